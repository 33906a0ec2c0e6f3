"""CPU seconds and bytes read of a daily `plan` and `encode`, with 1% of users due, and of `promote` and `publish`.

Start-up and the model are left out: the commands run in this process, and the encoder returns a constant.
Events are written straight to the `events` table, so no Spark is needed.
"""

import contextlib
import json
import tempfile
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import psutil
import pyarrow as pa
from click.testing import CliRunner

from longhist.jobs.cli import main as longhist
from longhist.jobs.config import load_config
from longhist.jobs.local.servers import local_redis
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.jobs.warehouse.ledger import Delivery
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inputs.history import HOUR, TIME, to_micros

DAY = 24 * HOUR
ITEMS = pa.array([f"item-{number}" for number in range(50_000)])
TITLES = pa.array([f"title of item {number}" for number in range(50_000)])


def deliver(warehouse: Warehouse, users: list[str], events: int, start: int, end: int, clicked: float) -> None:
    """So many events for each user, between two times."""
    rng, batch = np.random.default_rng(start), uuid.uuid4().hex[:16]
    delivery, users = int(rng.integers(2**62)), [users[index] for index in np.argsort(slots.of(users))]

    def rows(some: list[str]) -> pa.Table:
        owner, count = np.repeat(np.arange(len(some)), events), len(some) * events
        times, items = rng.integers(start // 1000, end // 1000, count) * 1000, rng.zipf(1.2, count) % len(ITEMS)
        columns = {
            "slot": slots.of(some)[owner],
            "user": pa.array(some).take(owner),
            "timestamp": times,
            "surface": pa.repeat("feed", count),
            "item_id": ITEMS.take(items),
            "text": TITLES.take(items),
            "clicked_at": pa.array(times, TIME, mask=rng.random(count) >= clicked),
            "key": rng.integers(2**62, size=count),
            "content": rng.integers(2**62, size=count),
            "delivery": np.full(count, delivery),
        }
        return pa.table([columns.get(field.name, pa.nulls(count, field.type)) for field in COPY_SCHEMA], COPY_SCHEMA)

    chunks = (rows(users[first : first + 100]) for first in range(0, len(users), 100))
    files = warehouse.events.table.folder("event", COPY_SCHEMA, batch).write(chunks)
    origin = {"source": "log", "file": batch, "size": 0, "modified_at": 0, "content": batch, "mapping": "", "shape": {}}
    warehouse.events.append(batch, files, [Delivery(id=delivery, read_at=end, **origin)])


@contextlib.contextmanager
def measuring(figures: dict[str, Any], name: str) -> Iterator[None]:
    read, start = psutil.Process().io_counters().read_chars, time.process_time()
    yield
    megabytes = (psutil.Process().io_counters().read_chars - read) / 1e6
    figures[name] = {"cpu_seconds": round(time.process_time() - start, 2), "mb_read": round(megabytes, 1)}


@click.command(help=__doc__)
@click.option("--users", default=15_000)
@click.option("--events", default=940, help="For each user, over a year.")
def main(users: int, events: int) -> None:
    names, figures = [f"puid:{number}" for number in range(users)], dict[str, Any]()
    first = datetime.now(UTC) - timedelta(days=30)
    with tempfile.TemporaryDirectory() as scratch, local_redis(Path(scratch)) as url:
        file = Path(scratch, "longhist.toml")
        file.write_text(f'[redis]\nurl = "{url}"\n[surfaces]\nfeed = "ads"\n[model]\nsize = "tiny"\n')
        warehouse = Warehouse(load_config(file))

        def run(*arguments: str) -> dict[str, Any]:
            result = CliRunner().invoke(longhist, [*arguments, f"--config={file}", "--json"], catch_exceptions=False)
            if result.exit_code:
                raise click.ClickException(result.output)
            return dict(json.loads(result.stdout))

        def plan_and_encode(name: str, *arguments: str) -> None:
            with measuring(figures, name):
                planned = run("plan", *arguments)
                shards = [run("encode", "--plan", planned["plan"], "--shard", shard) for shard in planned["shards"]]
            figures[name]["encoded"] = sum(shard["encoded"] for shard in shards)

        version, cutoff = run("train", "--untrained")["model_version"], f"--cutoff={first.isoformat()}"
        run("export", version)
        deliver(warehouse, names, events, to_micros(first) - 365 * DAY, to_micros(first), clicked=0.02)
        with measuring(figures, "first merge"):
            run("merge")
        figures["first merge"]["mb_written"] = round(sum(each.size for each in warehouse.timelines.pin().files) / 1e6)
        width = warehouse.models.manifest(version).width
        with mock.patch.object(BatchEncoder, "encode", lambda _, histories, *__: np.ones((len(histories), width))):
            plan_and_encode("everyone", "--full", "--model", version, cutoff)
            with measuring(figures, "promote"):
                run("promote", version, "--force", cutoff)
            for day in (1, 2, 3):
                start, end = to_micros(first) + (day - 1) * DAY, to_micros(first) + day * DAY
                deliver(warehouse, names[day::3], 8, start, end, clicked=0)
                deliver(warehouse, names[day::100], 1, start + 1, end, clicked=1)
                run("merge")
                plan_and_encode(f"day {day}", f"--cutoff={(first + timedelta(days=day)).isoformat()}")
                with measuring(figures, "publish"):
                    run("publish")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

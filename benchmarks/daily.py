"""CPU seconds and bytes read of a daily `plan` and `encode`, with 1% of users due, and of `promote`, `rollback` and
`publish`.

Start-up and the model are left out: the commands run in this process, and the encoder returns a constant.
"""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import numpy as np
import psutil
from click.testing import CliRunner
from deliveries import DAY, configure, deliver

from longhist.jobs.cli import main as longhist
from longhist.jobs.config import load_config
from longhist.jobs.local.servers import local_redis
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inputs.history import Timelines, to_micros

Figures = dict[str, dict[str, float]]


@contextlib.contextmanager
def measuring(figures: Figures, name: str) -> Iterator[None]:
    read, start = psutil.Process().io_counters().read_chars, time.process_time()
    yield
    megabytes = (psutil.Process().io_counters().read_chars - read) / 1e6
    figures[name] = {"cpu_seconds": round(time.process_time() - start, 2), "mb_read": round(megabytes, 1)}


def days_and_a_rollout(file: Path, users: list[str], events: int) -> Figures:
    warehouse, figures, first = Warehouse(load_config(file)), Figures(), datetime.now(UTC) - timedelta(days=30)

    def run(*arguments: str) -> dict[str, Any]:
        result = CliRunner().invoke(longhist, [*arguments, f"--config={file}", "--json"], catch_exceptions=False)
        if result.exit_code:
            raise click.ClickException(result.output)
        return dict(json.loads(result.stdout))

    def measure(name: str, *arguments: str) -> None:
        with measuring(figures, name):
            run(*arguments)

    def cutoff(day: int) -> str:
        return f"--cutoff={(first + timedelta(days=day)).isoformat()}"

    def plan_and_encode(name: str, *arguments: str) -> None:
        with measuring(figures, name):
            planned = run("plan", *arguments)
            shards = [run("encode", "--plan", planned["plan"], "--shard", shard) for shard in planned["shards"]]
        figures[name]["encoded"] = sum(shard["encoded"] for shard in shards)

    old, new = (run("train", "--untrained")["model_version"] for _ in range(2))
    for version in (old, new):
        run("export", version)
    deliver(warehouse, users, events, to_micros(first) - 365 * DAY, to_micros(first), clicked=0.02)
    measure("first merge", "merge")
    figures["first merge"]["mb_written"] = round(sum(each.size for each in warehouse.timelines.pin().files) / 1e6)

    width = warehouse.models.manifest(old).width

    def constant_vectors(_: BatchEncoder, chunks: Iterable[Timelines], *__: object) -> Iterator[SimpleNamespace]:
        return (SimpleNamespace(result=partial(np.ones, (len(histories), width))) for histories in chunks)

    with mock.patch.object(BatchEncoder, "encode_each", constant_vectors):
        run("promote", old, "--force", cutoff(0))
        for day in (1, 2, 3):
            start, end = to_micros(first) + (day - 1) * DAY, to_micros(first) + day * DAY
            deliver(warehouse, users[day::3], 8, start, end, clicked=0)
            deliver(warehouse, users[day::100], 1, start + 1, end, clicked=1)
            run("merge")
            plan_and_encode(f"day {day}", cutoff(day))
            measure("publish", "publish")
        with measuring(figures, "everyone"):
            run("encode", "--full", "--model", new, cutoff(3))
        measure("promote", "promote", new, "--force", cutoff(3))
        measure("rollback, the switch", "rollback", "--if-served", cutoff(3))
        run("promote", new, "--force", cutoff(3))
        measure("rollback, with its refresh", "rollback", cutoff(3))
    return figures


@click.command(help=__doc__)
@click.option("--users", default=15_000)
@click.option("--events", default=940, help="For each user, over a year.")
def main(users: int, events: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, local_redis(Path(scratch)) as url:
        file = configure(Path(scratch), url)
        figures = days_and_a_rollout(file, [f"puid:{number}" for number in range(users)], events)
    for name, step in figures.items():
        print(f"{name}: {json.dumps(step)}")
    for name in ("promote", "rollback, the switch", "rollback, with its refresh"):
        print(f"{name} / publish: {figures[name]['cpu_seconds'] / figures['publish']['cpu_seconds']:.1f}x")


if __name__ == "__main__":
    main()

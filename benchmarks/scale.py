"""A million users and 100 million events, from CSV logs to Redis and through one more day, with the `tiny` model.

The logs are those of 10,000 simulated users, repeated under other ids. Settings are the defaults, but that training is
capped at 200,000 tokens; `promote` skips the quality gate. Each step is a process, and is printed as it ends. Run this
again with the same FOLDER to go on after the last step that finished. The default size needs about 45 GB there.
"""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Any

import click
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import redis
from processes import longhist
from pyarrow import csv

from longhist.jobs.local.servers import local_redis
from longhist.jobs.simulation import simulate

SAMPLED_USERS = 10_000
DAYS = 30  # of the first load
EVENTS_PER_USER = 100
EVENTS_PER_ACCOUNT = 119  # users with no account have fewer
LAG = timedelta(days=2)
MEMORY_LIMIT_MB = 8000
COPY_NUMBER = "\x01"  # where it goes in a user's ids
MODEL = '[model]\nsize = "tiny"\nmax_training_tokens = 200_000\n'


class Progress:
    """What each finished step reported, kept in a file."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "progress.json"
        self.steps: dict[str, dict[str, Any]] = json.loads(self._file.read_text()) if self._file.exists() else {}

    def finish(self, step: str, **figures: Any) -> None:
        self.steps[step] = figures
        self._file.write_text(json.dumps(self.steps, indent=1))
        print(f"{step}: {json.dumps(figures)}", flush=True)


def make_sample(folder: Path, users: int) -> dict[str, Any]:
    """It ends at the last midnight, so each file is a whole day. Returns how many copies make `users`."""
    shutil.rmtree(folder, ignore_errors=True)
    end = datetime.combine(datetime.now(UTC), time.min, UTC)
    made = simulate(folder, users=SAMPLED_USERS, days=DAYS + 1, mean_events=EVENTS_PER_ACCOUNT, seed=21, end=end)
    (folder / "longhist.toml").write_text(made.config)
    days = [read_log(file)["uniq_id"] for file in sorted(folder.glob("logs/events/*"))[:DAYS]]
    with_a_history = len({user for day in days[: -LAG.days] for user in day.unique().to_pylist()})
    copies = math.ceil(max(users / with_a_history, users * EVENTS_PER_USER / sum(map(len, days))))
    return {"copies": copies, "last_day": (end - timedelta(days=1)).isoformat()}


def read_log(file: Path) -> pa.Table:
    with file.open() as lines:
        as_text = dict.fromkeys(next(lines).strip().split(","), pa.string())
    return csv.read_csv(file, convert_options=csv.ConvertOptions(column_types=as_text, strings_can_be_null=True))


def copies_of(file: Path, copies: int) -> Iterator[bytes]:
    """Its header, and then its rows once for each copy of the users."""
    rows, text = read_log(file), pa.BufferOutputStream()
    for name in ("puid", "uniq_id"):
        marked = pc.binary_join_element_wise(rows[name], COPY_NUMBER, "")
        rows = rows.set_column(rows.column_names.index(name), name, marked)
    csv.write_csv(rows, text, csv.WriteOptions(include_header=False, quoting_style="none"))
    template = text.getvalue().to_pybytes()
    yield f"{','.join(rows.column_names)}\n".encode()
    yield from (template.replace(COPY_NUMBER.encode(), b"%04d" % copy) for copy in range(copies))


def deliver(folder: Path, days: slice, copies: int) -> None:
    for source in (folder / "sample/logs").iterdir():
        (folder / "logs" / source.name).mkdir(parents=True, exist_ok=True)
        for file in sorted(source.iterdir())[days]:
            with (folder / "logs" / source.name / file.name).open("wb") as log:
                log.writelines(copies_of(file, copies))
    os.sync()  # or the next step would pay for it


def megabytes(folder: Path) -> int:
    return round(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6)


def two_days(folder: Path, url: str, progress: Progress) -> None:
    server, sample = redis.Redis.from_url(url), progress.steps["sample"]
    server_process = psutil.Process(server.info("server")["process_id"])

    def logs(step: str, days: slice) -> None:
        if step not in progress.steps:
            deliver(folder, days, sample["copies"])
            progress.finish(step, logs_mb=megabytes(folder / "logs"))

    def run(step: str, *arguments: str) -> dict[str, Any]:
        if step not in progress.steps:
            redis_cpu = sum(server_process.cpu_times()[:2])
            cost, report = longhist(folder, *arguments)
            progress.finish(
                step,
                **asdict(cost),
                redis_cpu_seconds=round(sum(server_process.cpu_times()[:2]) - redis_cpu, 1),
                redis_mb=round(server_process.memory_info().rss / 1e6),
                disk_mb={name: megabytes(folder / "warehouse" / name) for name in ("events", "timelines", "vectors")},
                report=report,
            )
        return dict(progress.steps[step]["report"])

    def plan_and_encode(day: str, *arguments: str) -> None:
        planned = run(f"{day} plan", "plan", *arguments)
        for shard in planned["shards"]:
            run(f"{day} encode {shard}", "encode", "--plan", planned["plan"], "--shard", shard)

    if "first promote" in progress.steps:  # this Redis is new
        longhist(folder, "publish")
    cutoff = datetime.fromisoformat(sample["last_day"]) - LAG
    first, following = (f"--cutoff={each.isoformat()}" for each in (cutoff, cutoff + timedelta(days=1)))

    logs("first logs", slice(DAYS))
    run("first ingest", "ingest")
    run("first merge", "merge")
    version = run("train", "train")["model_version"]
    plan_and_encode("first", "--full", "--model", version, first)
    run("first promote", "promote", version, "--force", first)

    logs("next logs", slice(DAYS, None))
    run("next ingest", "ingest")
    run("next merge", "merge")
    plan_and_encode("next", following)
    run("next publish", "publish")
    run("status", "status")
    run("audit", "audit")
    run("upkeep", "upkeep")


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(path_type=Path, resolve_path=True))
@click.option("--users", default=1_000_000)
def main(folder: Path | None, users: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, local_redis(Path(scratch)) as url:
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        progress = Progress(folder)
        if "sample" not in progress.steps:
            progress.finish("sample", **make_sample(folder / "sample", users))
        sources = (folder / "sample/longhist.toml").read_text()
        (folder / "longhist.toml").write_text(f'{sources}\n{MODEL}[redis]\nurl = "{url}"\n')
        two_days(folder, url, progress)

    commands = [step for step in progress.steps.values() if "peak_mb" in step]
    peak = max(step["peak_mb"] + step["redis_mb"] for step in commands)
    rows, vectors = (progress.steps[f"first {step}"]["report"] for step in ("ingest", "promote"))
    print(
        f"{rows['accepted']:,} rows and {vectors['written']:,} vectors in "
        f"{sum(step['seconds'] for step in commands) / 60:.1f} minutes. Peak memory with Redis: {peak:,} MB."
    )
    if peak > MEMORY_LIMIT_MB:
        raise click.ClickException(f"That is over {MEMORY_LIMIT_MB:,} MB.")


if __name__ == "__main__":
    main()

"""`longhist ingest` and `merge` beside plain_spark.py: a first load, and one more day. Start-up counts for both."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from longhist.jobs.simulation import simulate

LONGHIST = [sys.executable, "-m", "longhist.jobs.cli"]
PEER = [sys.executable, str(Path(__file__).with_name("plain_spark.py"))]


def seconds(folder: Path, *commands: list[str]) -> float:
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return round(time.perf_counter() - start, 1)


def load(folder: Path, config: str, files: list[Path]) -> float:
    """Deliver `files` to the project in `folder`, and time its reading them."""
    (folder / "logs/events").mkdir(parents=True, exist_ok=True)
    (folder / "longhist.toml").write_text(config)
    for file in files:
        (folder / "logs/events" / file.name).hardlink_to(file)
    return seconds(folder, [*LONGHIST, "ingest"], [*LONGHIST, "merge"])


@click.command(help=__doc__)
@click.option("--rows", default=10_000_000)
@click.option("--days", default=90)
@click.option("--seed", default=11)
def main(rows: int, days: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        long, short, logs = (Path(scratch, name) for name in ("long", "short", "logs"))
        # Accounts only, and no click log: the peer groups by puid and reads one kind of file.
        made = simulate(logs, users=rows // 1200, days=days + 1, accounts=1, seed=seed)
        config = made.config.partition("[sources.clicks]")[0]
        *history, one_more = sorted(logs.glob("logs/events/*.csv"))[: days + 1]

        first = load(long, config, history)
        day = load(long, config, [one_more])
        # The peer redoes everything each day, so one run, with the extra day, serves for both rows.
        peer = seconds(long, [*PEER, "logs/events/*.csv", "peer"])
        load(short, config, history[-days // 10 :])
        day_on_short = load(short, config, [one_more])

    timings = {"first_load": first, "one_more_day": day, "one_more_day_on_a_tenth": day_on_short, "plain_spark": peer}
    ratios = {"first_load": peer / first, "one_more_day": peer / day, "growth_with_history": day / day_on_short}
    print(
        json.dumps({"rows": made.event_rows, "seconds": timings, "ratios": {k: round(v, 2) for k, v in ratios.items()}})
    )


if __name__ == "__main__":
    main()

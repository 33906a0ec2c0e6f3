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
        full, empty, logs = (Path(scratch, name) for name in ("full", "empty", "logs"))
        # Accounts only, and no click log: the peer groups by puid and reads one kind of file.
        made = simulate(logs, users=rows // 1200, days=days + 1, accounts=1, seed=seed)
        config = made.config.partition("[sources.clicks]")[0]
        *history, one_more = sorted(logs.glob("logs/events/*.csv"))[: days + 1]

        first = load(full, config, history)
        day = load(full, config, [one_more])
        day_alone = load(empty, config, [one_more])
        # The peer redoes everything each day, so one run, with the extra day, serves for both rows.
        peer = seconds(full, [*PEER, "logs/events/*.csv", "peer"])

    timings = {"first_load": first, "one_more_day": day, "that_day_with_no_history": day_alone, "plain_spark": peer}
    ratios = {"first_load": peer / first, "one_more_day": peer / day, "growth_with_history": day / day_alone}
    print(
        json.dumps({"rows": made.event_rows, "seconds": timings, "ratios": {k: round(v, 2) for k, v in ratios.items()}})
    )


if __name__ == "__main__":
    main()

"""Seconds and peak memory of the commands whose memory could grow with the users: on simulated logs, and on ten times
the users. `scale.py` has the daily commands at a larger size.
"""

import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from processes import LONGHIST, Cost, longhist, measure

from longhist.jobs.local.servers import local_redis
from longhist.jobs.simulation import simulate

SETTINGS = """
[model]
size = "tiny"
finetune_epochs = 1

[evaluate]
extra_vector_ages = []
history_tokens = []
"""


def costs_of_commands(folder: Path, users: int, mean_events: int, seed: int) -> dict[str, Cost]:
    made, costs = simulate(folder, users=users, days=30, mean_events=mean_events, seed=seed), dict[str, Cost]()

    def run(command: str, *arguments: str) -> dict[str, Any]:
        costs[command], report = longhist(folder, command, *arguments)
        return report

    with local_redis(folder) as url:
        (folder / "longhist.toml").write_text(f'{made.config}{SETTINGS}[redis]\nurl = "{url}"\n')
        run("ingest")
        run("merge")
        trained = run("train")
        version = trained["model_version"]
        run("promote", version, "--force")
        run("predict", "--model", version, "--from", trained["trained_until"], "--out", "predictions.parquet")
        run("evaluate", "--model", version)
        run("histories", "--out", "histories.parquet")
        run("inspect", "puid:1")
        run("forget", "puid:1")
        run("upkeep")
    return costs


@click.command(help=__doc__)
@click.option("--users", default=700, help="In the smaller run. Fewer leave `evaluate` too few clicks.")
@click.option("--mean-events", default=60)
@click.option("--seed", default=21)
def main(users: int, mean_events: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, command in [
            ("longhist --help", [*LONGHIST, "--help"]),
            ("import longhist.featurestore", [sys.executable, "-c", "import longhist.featurestore"]),
        ]:
            print(f"{name}: {min(measure(command, Path(scratch))[0].seconds for _ in range(5))} s")
        small, large = (costs_of_commands(Path(scratch, str(n)), n, mean_events, seed) for n in (users, 10 * users))
    for name in small:
        both = json.dumps({users: asdict(small[name]), 10 * users: asdict(large[name])})
        print(f"{name}: memory grows {large[name].peak_mb / small[name].peak_mb:.2f}x {both}")


if __name__ == "__main__":
    main()

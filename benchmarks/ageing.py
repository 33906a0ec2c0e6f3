"""CPU seconds of each command, as a process with 256 open files: when the warehouse is new, and after many merges and
click refreshes with no upkeep."""

import json
import resource
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
from daily import DAY, deliver

from longhist.featurestore import VectorStore
from longhist.jobs.config import load_config
from longhist.jobs.ingest.merge import merge
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.local.servers import local_redis
from longhist.jobs.refresh.clicks import refresh_clicks
from longhist.jobs.warehouse import Warehouse
from longhist.model.inputs.history import to_micros

USERS = [f"puid:{number}" for number in range(200)]
COMMANDS = ["merge", "refresh --clicks", "plan", "encode", "publish", "status", "inspect puid:0"]


def cpu_seconds(folder: Path, command: str) -> tuple[float, str]:
    def used() -> float:
        return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))

    before, arguments = used(), [sys.executable, "-m", "longhist.jobs.cli", *command.split(), "--json"]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{command}: {done.stderr}")
    return round(used() - before, 2), done.stdout


@click.command(help=__doc__)
@click.option("--rounds", default=2000, help="Of one merge and one click refresh.")
def main(rounds: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    start = to_micros(datetime.now(UTC) - timedelta(days=30))
    with tempfile.TemporaryDirectory() as scratch, local_redis(folder := Path(scratch)) as url:
        settings = f'[redis]\nurl = "{url}"\n[surfaces]\nfeed = "ads"\n[model]\nsize = "tiny"\n'
        (folder / "longhist.toml").write_text(settings)
        config, store = load_config(folder / "longhist.toml"), VectorStore.from_url(url)
        warehouse = Warehouse(config)

        def arrive(number: int) -> None:
            users = USERS[number % 50 :: 50]
            deliver(warehouse, users, 1, start + number, start + DAY, clicked=1)
            store.notify_click(users[0])

        def measure(number: int) -> dict[str, float]:
            arrive(number)
            return {command: cpu_seconds(folder, command)[0] for command in COMMANDS}

        deliver(warehouse, USERS, 50, start - DAY, start, clicked=0.1)
        merge(Spark(config), config, warehouse)
        cpu_seconds(
            folder, f"promote {json.loads(cpu_seconds(folder, 'train --untrained')[1])['model_version']} --force"
        )
        figures = {"new": measure(0)}
        for number in range(1, rounds + 1):
            arrive(number)
            merge(Spark(config), config, warehouse)
            refresh_clicks(config, warehouse)
        figures["aged"] = measure(rounds + 1) | {"upkeep": cpu_seconds(folder, "upkeep")[0]}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

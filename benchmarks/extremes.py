"""CPU seconds and peak memory of the scheduled commands, on a small warehouse to which one extreme has been added.

The events are written straight to the `events` table, so `ingest` has nothing new to read.
"""

import tempfile
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
from deliveries import DAY, configure, deliver
from processes import longhist

from longhist.featurestore import VectorStore
from longhist.jobs.config import load_config
from longhist.jobs.local.servers import local_redis
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.ledger import Delivery
from longhist.model.inputs.history import HOUR, from_micros, to_micros

END = to_micros(datetime.now(UTC) - timedelta(days=3))
START = END - 30 * DAY
USERS = [f"puid:{number}" for number in range(300)]


def long_ledger(warehouse: Warehouse, files: int = 100_000) -> None:
    """Each file has rows of one day."""
    hours = [(START // HOUR + hour, 1000) for hour in range(24)]
    same = {"source": "log", "size": 0, "modified_at": 0, "content": "", "mapping": "", "shape": {}, "hours": hours}
    entries = [Delivery(id=number, file=f"logs/{number}.csv", read_at=END, **same) for number in range(files)]
    warehouse.events.append("earlier", [], entries)


EXTREMES: dict[str, Callable[[Warehouse], object]] = {
    "none": lambda _: None,
    "bot": lambda warehouse: deliver(warehouse, ["puid:bot"], 3_000_000, START + 1, END, 0.02),
    "texts": lambda warehouse: deliver(warehouse, USERS, 100, START + 1, END, 0.02, padding=60_000),
    "texts of one user": lambda warehouse: deliver(
        warehouse, ["puid:bot"], 30_000, START + 1, END, 0.02, padding=60_000
    ),
    "ledger": long_ledger,
    "erasures": lambda warehouse: warehouse.erasures.add([f"uniq:{n}" for n in range(10**6)], from_micros(START - 1)),
}


def costs_with(extreme: str, folder: Path, url: str) -> dict[str, str]:
    (folder / "logs").mkdir()
    warehouse, costs = Warehouse(load_config(configure(folder, url, '[sources.log]\npath = "logs"\n'))), {}

    def run(*command: str, name: str | None = None) -> None:
        cost, _ = longhist(folder, *command)
        costs[name or command[0]] = f"{cost.cpu_seconds} s, {cost.peak_mb} MB"

    deliver(warehouse, USERS, 10, START, END, 0.02)
    EXTREMES[extreme](warehouse)
    run("merge")
    run("promote", longhist(folder, "train", "--untrained")[1]["model_version"], "--force")
    run("ingest")
    deliver(warehouse, USERS[:3], 1, END - 1000, END, 1)
    run("merge", name="next merge")
    VectorStore.from_url(url).notify_click(USERS[0])
    run("refresh", "--clicks", name="click refresh")
    run("status")
    longhist(folder, "forget", USERS[1], "puid:bot")
    run("upkeep")
    return costs


@click.command(help=__doc__)
@click.argument("extremes", nargs=-1, type=click.Choice(list(EXTREMES)))
def main(extremes: tuple[str, ...]) -> None:
    for extreme in extremes or EXTREMES:
        with tempfile.TemporaryDirectory() as scratch, local_redis(Path(scratch)) as url:
            print(f"{extreme}: {costs_with(extreme, Path(scratch), url)}", flush=True)


if __name__ == "__main__":
    main()

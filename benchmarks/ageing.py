"""CPU seconds of each command, as a process that may open 256 files: on a new warehouse, and on one that has been
through many merges and click refreshes with no upkeep.

Each round leaves a log file, its ledger entry and its events as `ingest` would, and then runs a real merge and a real
click refresh in this process. With a FOLDER, `--rounds` is a total: run it again to go on, or to measure again.
"""

import contextlib
import json
import resource
import shutil
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
from deliveries import DAY, configure, deliver
from processes import longhist
from tqdm import tqdm

from longhist.featurestore import VectorStore
from longhist.jobs.config import load_config
from longhist.jobs.ingest.merge import merge
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.local.servers import local_redis
from longhist.jobs.refresh.clicks import refresh_clicks
from longhist.jobs.warehouse import Warehouse
from longhist.model.inputs.history import HOUR, from_micros, to_micros

OPEN_FILES = 256
MAX_RATIO = 2
USERS = [f"puid:{number}" for number in range(500)]
USERS_A_ROUND = 4
START = to_micros(datetime.now(UTC) - timedelta(days=30))


class Project:
    """A folder with logs and a warehouse, and a Redis of its own."""

    def __init__(self, folder: Path, url: str) -> None:
        self.folder, self.store = folder, VectorStore.from_url(url)
        self.config = load_config(configure(folder, url, '[sources.log]\npath = "logs"\n'))
        self.warehouse = Warehouse(self.config)

    def log(self, name: str, users: list[str]) -> Path:
        rows = (f"{from_micros(START).isoformat()},{user.removeprefix('puid:')},feed,{name},1\n" for user in users)
        (file := self.folder / f"logs/{name}.csv").parent.mkdir(exist_ok=True)
        file.write_text("timestamp,puid,surface,item_id,clicked\n" + "".join(rows))
        return file

    def fill(self) -> None:
        self.log("first", USERS[:1])
        longhist(self.folder, "ingest")
        deliver(self.warehouse, USERS, 200, START - 30 * DAY, START, clicked=0.1)
        longhist(self.folder, "merge")
        longhist(self.folder, "promote", self.new_version(), "--force")

    def new_version(self) -> str:
        return str(longhist(self.folder, "train", "--untrained")[1]["model_version"])

    def age(self, rounds: int) -> None:
        (first,) = self.warehouse.events.ledger().of_file("log", "logs/first.csv")
        like_first = {name: getattr(first, name) for name in ("mapping", "shape", "first_event_at", "last_event_at")}
        for number in tqdm(range(len(list(self.folder.glob("logs/round-*"))), rounds), unit=" rounds"):
            users = USERS[number % (len(USERS) // USERS_A_ROUND) :: len(USERS) // USERS_A_ROUND]
            file = self.log(f"round-{number}", users)
            read = {
                "file": f"logs/{file.name}",
                "size": file.stat().st_size,
                "modified_at": file.stat().st_mtime_ns // 1000,
            }
            counts = {"accepted": len(users), "hours": [(START // HOUR, len(users))], "read_at": read["modified_at"]}
            deliver(self.warehouse, users, 1, START + number, START + DAY, clicked=1, **like_first | read | counts)
            assert merge(Spark(self.config), self.config, self.warehouse).rows == len(users)
            self.store.notify_click(users[0])
            assert refresh_clicks(self.config, self.warehouse).encoded

    def measure(self) -> dict[str, float]:
        self.log("last", USERS[:USERS_A_ROUND])
        self.store.notify_click(USERS[0])
        version, seconds = self.warehouse.rollout.state().live, {}
        daily = ["ingest", "merge", "refresh --clicks", "plan", "encode", "publish", "status", "refresh --full"]
        reading = [
            "audit",
            "models",
            "inspect puid:0",
            "histories --out h.parquet",
            f"vectors --model {version} --out v",
        ]
        changing = [f"promote {self.new_version()} --force", "rollback", "forget puid:1", "upkeep"]
        for command in [*daily, *reading, *changing]:
            name = command if command.startswith("refresh") else command.split()[0]
            cost, report = longhist(self.folder, *command.split())
            assert name != "ingest" or report["files"] == 1
            seconds[name] = cost.cpu_seconds
        return seconds


@contextlib.contextmanager
def project_in(folder: Path) -> Iterator[Project]:
    folder.mkdir(parents=True, exist_ok=True)
    with local_redis(folder) as url:
        project = Project(folder, url)
        if project.warehouse.rollout.state().served:
            longhist(folder, "publish")
        else:
            project.fill()
        yield project


def measure_a_copy(folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch, project_in(shutil.copytree(folder, Path(scratch, "copy"))) as copy:
        return copy.measure()


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(path_type=Path, resolve_path=True))
@click.option("--rounds", default=2000, help="Of one merge and one click refresh.")
@click.option("--no-measure", is_flag=True, help="Only age the FOLDER.")
def main(folder: Path | None, rounds: int, no_measure: bool) -> None:
    # The soft limit, which a JVM raises for itself: Spark has more jars than this.
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as scratch:
        new, aged = (Path(folder or scratch, name) for name in ("new", "aged"))
        with project_in(aged) as project:
            if not new.exists():
                shutil.copytree(aged, new)
            project.age(rounds)
        if no_measure:
            return
        when_new, when_aged = measure_a_copy(new), measure_a_copy(aged)
    ratios = {name: round(when_aged[name] / when_new[name], 2) for name in when_new}
    print(json.dumps({"new": when_new, f"after {rounds} rounds": when_aged, "ratio": ratios}, indent=1))
    if slow := [name for name, ratio in ratios.items() if ratio > MAX_RATIO]:
        raise click.ClickException(f"Over {MAX_RATIO} times as long as when new: {', '.join(slow)}.")


if __name__ == "__main__":
    main()

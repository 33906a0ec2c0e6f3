"""`demo`: the whole product on simulated logs, from training to a ranked page of ads."""

import contextlib
import csv
import logging
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from longhist.jobs.config import Config, load_config
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.ingest.spark import require_java
from longhist.jobs.local.api import DagRun
from longhist.jobs.local.demo_ranker import Ranking, demo_ranker
from longhist.jobs.local.servers import require_redis, wait_until
from longhist.jobs.local.stack import STATE, Stack, local_stack, sole_use
from longhist.jobs.simulation import simulate

log = logging.getLogger(__name__)

USERS, DAYS, MEAN_EVENTS = 500, 40, 250
NEW_DAYS = 4
"""The newest logs arrive after training, for the daily DAG to find."""
SETTINGS = """
[model]
size = "tiny"

[redis]
recent_events = true

[airflow]
retries = 0
"""
DEMO_FOLDERS = ("logs", "undelivered", "warehouse", "export")


@dataclass(frozen=True)
class DemoReport:
    folder: Path
    model_version: str
    runs: list[DagRun]
    ranking: Ranking
    lift: dict[str, Any]
    report: str
    seconds: float

    def __str__(self) -> str:
        ranking, lift = self.ranking, self.lift
        return "\n".join(
            [
                "",
                *(f"{run}\n" for run in self.runs),
                f"The ranker asked longhist serve, at {ranking.server}, about {ranking.user}.",
                f"Their vector in Redis: {ranking.vector_width} numbers from model "
                f"{self.model_version}, {ranking.vector_age_days:.1f} days old.",
                f'With that and their {ranking.recent_events} latest events, for the query "{ranking.query}":',
                *(f"  {chance:6.1%}  {ad}" for ad, chance in ranking.click_probabilities.items()),
                "",
                f"On these simulated logs, the model adds {lift['percent']:+.2f} points to a CatBoost ranker "
                f"(95% interval {lift['low']:+.2f} to {lift['high']:+.2f}).",
                f"Report: {self.report}",
                f"Took {self.seconds:.0f} s. The config, logs and warehouse are in {self.folder}.",
            ]
        )


@contextlib.contextmanager
def run_demo(folder: Path) -> Iterator[tuple[Stack, DemoReport]]:
    """Airflow, Redis and `longhist serve` stay up until the block ends."""
    started = time.monotonic()
    require_java()
    require_redis()
    with _cleared(folder):
        config = _simulate(folder)
        with local_stack(config, own_redis=True) as stack:
            api = stack.airflow.api
            stack.watch_clicks()
            retrain = _succeeded(api.run("longhist_retrain"))
            evaluation = retrain["evaluate"].report or {}
            version = (retrain["train_all_days"].report or {})["model_version"]
            promote = _succeeded(api.run("longhist_promote", {"model_version": version}))
            user = _deliver_new_logs(folder)
            daily = _succeeded(api.run("longhist_daily"))
            with demo_ranker(stack) as ranker:
                log.info("%s clicks, and the ranker tells longhist serve", user)
                ranker.click(user)
                runs, ranking = [retrain, promote, daily, _click_refresh(stack)], ranker.rank(user)
                lift, page, seconds = evaluation["lift"], evaluation["report"], time.monotonic() - started
                yield stack, DemoReport(folder, version, runs, ranking, lift, page, seconds)


@contextlib.contextmanager
def _cleared(folder: Path) -> Iterator[None]:
    """Clear away an earlier demo, and nothing else."""
    lock = folder / STATE / ".demo"
    if not lock.exists() and any(folder.glob("*")):
        raise UsageError(f"{folder} holds files that are not an earlier demo's. Name an empty folder, or a new one.")
    with sole_use(lock):
        # `longhist up` may be running on the earlier demo's config.
        with sole_use(lock.with_name("longhist.lock")):
            for name in DEMO_FOLDERS:
                shutil.rmtree(folder / name, ignore_errors=True)
        yield


def _simulate(folder: Path) -> Config:
    made = simulate(folder, users=USERS, days=DAYS, mean_events=MEAN_EVENTS)
    log.info("Simulated %s events of %s users over %d days", f"{made.event_rows:,}", f"{USERS:,}", DAYS)
    first_new = f"{made.end - timedelta(days=NEW_DAYS):%F}"
    for file in list(folder.glob("logs/*/*.csv")):
        if file.stem >= first_new:
            held = folder / "undelivered" / file.relative_to(folder / "logs")
            held.parent.mkdir(parents=True, exist_ok=True)
            file.rename(held)
    (folder / "longhist.toml").write_text(made.config + SETTINGS, encoding="utf-8")
    return load_config(folder / "longhist.toml")


def _deliver_new_logs(folder: Path) -> str:
    """Returns the account that is busiest in them."""
    accounts = Counter[str]()
    for file in folder.glob("undelivered/events/*.csv"):
        with file.open(encoding="utf-8", newline="") as rows:
            accounts.update(row["puid"] for row in csv.DictReader(rows) if row["puid"])
    shutil.copytree(folder / "undelivered", folder / "logs", dirs_exist_ok=True)
    shutil.rmtree(folder / "undelivered")
    return f"puid:{accounts.most_common(1)[0][0]}"


def _click_refresh(stack: Stack) -> DagRun:
    api = stack.airflow.api
    wait_until(lambda: api.runs("longhist_click"), list(stack.airflow.servers.values()), "longhist_click")
    return _succeeded(api.wait("longhist_click", api.runs("longhist_click")[0]["dag_run_id"]))


def _succeeded(run: DagRun) -> DagRun:
    if run.failures:
        raise JobError("\n".join([str(run), *run.failures]))
    return run

"""Everything that a config needs to run on one machine: Redis and Airflow."""

import contextlib
import fcntl
import os
import shlex
import shutil
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.ingest.spark import require_java
from longhist.jobs.local.airflow import LocalAirflow, local_airflow
from longhist.jobs.local.servers import local_redis

STATE = ".longhist"


@dataclass(frozen=True)
class Stack:
    config: Config
    airflow: LocalAirflow
    redis_url: str | None
    """Of the Redis that was started for it, if one was."""

    def __str__(self) -> str:
        exports = {"LONGHIST_CONFIG": str(self.config.file), "LONGHIST_REDIS_URL": self.redis_url}
        shell = " ".join(f"{name}={shlex.quote(value)}" for name, value in exports.items() if value)
        return (
            f"Airflow:  {self.airflow.url}\n"
            f"Login:    {self.airflow.user} / {self.airflow.password}\n"
            f"Commands: export {shell}\n"
            "Ctrl-C stops it."
        )

    def watch_clicks(self) -> None:
        self.airflow.api.watch(f"{self.config.name}_click")

    def stay_up(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                self.airflow.check()
                time.sleep(1)


@contextlib.contextmanager
def local_stack(config: Config, *, scheduled: bool = False, own_redis: bool = False) -> Iterator[Stack]:
    """Start Airflow afresh, and a Redis if the config names none. Unless `scheduled`, the clock starts no runs."""
    if not (config.airflow.command or config.airflow.kubernetes):
        require_java()
    named = "url" in config.redis.model_fields_set or os.environ.get("LONGHIST_REDIS_URL")
    folder = config.file.parent / STATE / config.name
    with contextlib.ExitStack() as stack:
        stack.enter_context(sole_use(folder.with_name(f"{config.name}.lock")))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        environment, redis_url = dict(os.environ), None
        if own_redis or not (named or config.airflow.redis_connection):
            redis_url = environment["LONGHIST_REDIS_URL"] = stack.enter_context(local_redis(folder))
        airflow = stack.enter_context(local_airflow(config, folder, environment, scheduled=scheduled))
        yield Stack(config, airflow, redis_url)


@contextlib.contextmanager
def sole_use(lock: Path) -> Iterator[None]:
    lock.parent.mkdir(parents=True, exist_ok=True)
    (lock.parent / ".gitignore").write_text("*\n")
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"longhist is already running in {lock.parent.parent}. Stop that one first.") from None
        yield


def stop_on_signals() -> None:
    """Treat `kill` and a closed terminal as Ctrl-C, so that servers are stopped in order."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

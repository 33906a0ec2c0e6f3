"""A command as a process on the Airflow worker."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence

from longhist.dags.tasks.connections import connection_environment
from longhist.jobs.config import Config
from longhist.jobs.local.child_process import LONGHIST, tethered

LOG_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "TQDM_MININTERVAL": "30"}
"""A log gets lines as they come, and a progress bar only now and then."""


def run_process(config: Config, arguments: Sequence[str], on_line: Callable[[str], object]) -> int:
    environment = {
        **LOG_ENVIRONMENT,
        **os.environ,
        **connection_environment(config.airflow),
        "LONGHIST_CONFIG": str(config.file),
    }
    # The report waits in a file, where no line of Spark's can land in the middle of it.
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stdout,
        tethered(
            [*(config.airflow.command or LONGHIST), *arguments],
            env=environment,
            cwd=config.file.parent,
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        _relay(process.stderr or (), on_line)
        exit_code = process.wait()
        stdout.seek(0)
        _relay(stdout, on_line)
    return exit_code


def _relay(lines: Iterable[str], on_line: Callable[[str], object]) -> None:
    for line in filter(None, map(str.rstrip, lines)):
        on_line(line)

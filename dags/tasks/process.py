"""A command as a process on the Airflow worker."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context

from longhist.dags.tasks.command import Command
from longhist.dags.tasks.connections import connection_environment
from longhist.dags.tasks.exceptions import AirflowException
from longhist.dags.tasks.output import TASK_ENVIRONMENT, Output
from longhist.jobs.config import Config, load_config
from longhist.jobs.local.child_process import LONGHIST, child_process


class ProcessCommand(Command):
    _running = False

    def execute(self, context: Context) -> Any:
        arguments, output = self.command_line(context), Output(self.log.log)
        self._running = True
        try:
            exit_code = _run(load_config(self.config_path), arguments, output)
        finally:
            self._running = False
        return self.conclude(context, output, exit_code)

    def on_kill(self) -> None:
        """Unwind `execute`, which stops the process on its way out."""
        if self._running:
            raise AirflowException(f"longhist {self.command} was stopped.")


def _run(config: Config, arguments: Sequence[str], output: Output) -> int:
    environment = {
        **TASK_ENVIRONMENT,
        **os.environ,
        **connection_environment(config.airflow),
        "LONGHIST_CONFIG": str(config.file),
    }
    # The JSON goes to a file, where no line of Spark's can land in the middle of it.
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stdout,
        child_process(
            [*(config.airflow.command or LONGHIST), *arguments],
            env=environment,
            cwd=config.file.parent,
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        for line in process.stderr or ():
            output.read(line)
        exit_code = process.wait()
        stdout.seek(0)
        for line in stdout:
            output.read(line)
    return exit_code

"""The one kind of task: a `longhist` command."""

import contextlib
import itertools
import json
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from longhist.dags.tasks.forms import refuse_unknown_fields
from longhist.dags.tasks.placement import node_pool
from longhist.dags.tasks.process import run_process
from longhist.jobs.config import load_config
from longhist.jobs.errors import UsageError

Report = dict[str, Any]
Arguments = Sequence[str] | Callable[[Context], Sequence[str]]


class Command(BaseOperator):
    """Runs `longhist COMMAND --json ARGUMENTS` as a process or a pod, and pushes what it prints as XCom `report`.

    No field is a template. What was typed into a form reaches the command through a function of the run's context,
    so neither Jinja nor a shell ever reads it.
    """

    custom_operator_name = "longhist"
    ui_color = "#dbeafe"

    def __init__(self, *, config_file: str, command: str, arguments: Arguments = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config_file = config_file
        self.command = command
        self.arguments = arguments
        self._running = False

    def execute(self, context: Context) -> Any:
        refuse_unknown_fields(context)
        extra = self.arguments(context) if callable(self.arguments) else self.arguments
        arguments = [self.command, "--json", *extra]
        # What follows `--` is users' ids. Airflow's masking does not reach every copy of a task's log.
        self.log.info("longhist %s", shlex.join(itertools.takewhile(lambda argument: argument != "--", arguments)))
        output = Output()
        self._running = True
        try:
            exit_code = self._run(arguments, context, output)
        finally:
            self._running = False

        if output.report is not None:
            context["ti"].xcom_push(key="report", value=output.report)
        if exit_code == 0 and output.report is not None:
            return self.conclude(output.report)
        # A command that ran to its report, or was called wrongly, would only say the same again.
        final = exit_code == UsageError.exit_code or bool(output.report and output.report.get("failures"))
        failure = AirflowFailException if final else AirflowException
        raise failure(f"longhist {self.command} exited with {exit_code}: {output.cause}")

    def conclude(self, report: Report) -> Any:
        """The task's return value."""

    def on_kill(self) -> None:
        """Unwind `execute`, which stops the process or deletes the pod on its way out."""
        if self._running:
            raise AirflowException(f"longhist {self.command} was stopped.")

    def _run(self, arguments: list[str], context: Context, output: "Output") -> int:
        config = load_config(self.config_file)
        if nodes := node_pool(config, self.command):
            # The Kubernetes client takes over a second to import, which parsing must not pay.
            from longhist.dags.tasks.pod import run_pod

            return run_pod(config, nodes, arguments, context, output.read)
        return run_process(config, arguments, lambda line: self.log.info("%s", output.read(line)))


class Plan(Command):
    """Returns the arguments of each `encode` shard that has work."""

    def conclude(self, report: Report) -> list[list[str]]:
        return [[f"--plan={report['plan']}", f"--shard={shard}"] for shard in report["shards"]]


class Output:
    """What a command printed. A pod's log mixes its two streams, so the report is known by its shape."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self._last_message = "it printed nothing."

    def read(self, line: str) -> str:
        if line.startswith("{"):
            with contextlib.suppress(ValueError):
                self.report = json.loads(line)
        else:
            self._last_message = line
        return line

    @property
    def cause(self) -> str:
        return "\n".join((self.report or {}).get("failures") or [self._last_message])


def report_of(task_id: str, context: Context) -> Report:
    """What an earlier task of this run printed."""
    report: Report = context["ti"].xcom_pull(task_ids=task_id, key="report")
    return report

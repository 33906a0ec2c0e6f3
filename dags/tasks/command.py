"""What every task is: one `longhist` command. `process.py` and `pod.py` are the two ways to run it."""

import itertools
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from airflow.sdk import BaseOperator, Context

from longhist.dags.tasks.exceptions import AirflowException, AirflowFailException
from longhist.dags.tasks.forms import refuse_unknown_fields
from longhist.dags.tasks.output import Output, Report
from longhist.dags.tasks.summaries import summary
from longhist.jobs.errors import UsageError

Arguments = Sequence[str] | Callable[[Context], Sequence[str]]


class Command(BaseOperator):
    """Runs `longhist COMMAND --json OPTIONS`, logs its readable report, and pushes the JSON as XCom `report`.

    No field is a template. What was typed into a form reaches the command through a function of the run's context,
    so neither Jinja nor a shell ever reads it.

    :param describe: gives the sentence that ends the log, in place of the command's usual one
    :param returns: gives the task's return value, in place of that sentence
    """

    template_fields: Sequence[str] = ()
    custom_operator_name = "longhist"
    ui_color = "#dbeafe"

    def __init__(
        self,
        *,
        config_path: str,
        command: str,
        options: Arguments = (),
        describe: Callable[[Report], str] | None = None,
        returns: Callable[[Report], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.config_path = config_path
        self.command = command
        self.options = options
        self.describe = describe
        self.returns = returns

    def command_line(self, context: Context) -> list[str]:
        refuse_unknown_fields(context)
        line = [self.command, "--json", *(self.options(context) if callable(self.options) else self.options)]
        # What follows `--` is users' ids. Airflow's masking does not reach every copy of a task's log.
        self.log.info("longhist %s", shlex.join(itertools.takewhile(lambda argument: argument != "--", line)))
        return line

    def conclude(self, context: Context, output: Output, exit_code: int) -> Any:
        """Return the task's value, or raise its failure."""
        if output.report is not None:
            context["ti"].xcom_push(key="report", value=output.report)
        if exit_code or output.report is None:
            final = exit_code == UsageError.exit_code or output.would_fail_again
            self.log.error("Failed%s: %s", ", and a retry would not help" if final else "", output.cause)
            failure = AirflowFailException if final else AirflowException
            raise failure(f"longhist {self.command} exited with {exit_code}: {output.cause}") from None
        sentence = self.describe(output.report) if self.describe else summary(self.command, output.report)
        self.log.info("%s%s", sentence, " See the warnings above." if output.warnings else "")
        return self.returns(output.report) if self.returns else sentence


def report_of(task_id: str, context: Context) -> Report:
    """The report of an earlier task of this run. It is empty if that task printed none."""
    report: Report | None = context["ti"].xcom_pull(task_ids=task_id, key="report")
    return report or {}

from collections.abc import Callable, Sequence

from airflow.sdk import DAG, Context, Param

from longhist.dags.tasks.command import Command, report_of
from longhist.dags.tasks.forms import flags, model_version
from longhist.dags.tasks.graph import command, encode_shards, longhist_dag
from longhist.jobs.config import Config


def promote(config: Config) -> DAG:
    form = {
        "model_version": model_version(),
        "beside": Param(False, type="boolean", title="Beside", description="Serve it, but keep the live version."),
        "force": Param(False, type="boolean", title="Force", description="Even if untrained, or worse than the live."),
    }
    about = "Encode and publish everyone for a model version, then make it live."
    with longhist_dag(config, "promote", about, params=form) as dag:
        promotion(config, _chosen, "beside", "force")
    return dag


def rollback(config: Config) -> DAG:
    with longhist_dag(config, "rollback", "Refresh the previous model version, and make it live again.") as dag:
        # After a try that worked but was not heard from, another would roll back the rollback.
        command(config, "rollback", retries=0)
    return dag


def retire(config: Config) -> DAG:
    form = {"model_version": model_version()}
    with longhist_dag(config, "retire", "Stop serving a model version.", params=form) as dag:
        command(config, "retire", lambda context: [_chosen(context)])
    return dag


def promotion(config: Config, version: Callable[[Context], str], *fields: str) -> Command:
    """check >> plan >> encode >> promote, so that a refused version costs no GPU hours. Returns `check`."""

    def arguments(context: Context, *more: str) -> Sequence[str]:
        return [version(context), *flags(context, *fields), *more]

    check = command(config, "promote", lambda context: arguments(context, "--dry-run"), task_id="check")
    switch = command(config, "promote", lambda context: arguments(context, _planned_cutoff(context)))
    check >> encode_shards(config, lambda context: ["--full", f"--model={version(context)}"], switch)
    return check


def _chosen(context: Context) -> str:
    return str(context["params"]["model_version"])


def _planned_cutoff(context: Context) -> str:
    return f"--cutoff={report_of('plan', context)['cutoff']}"

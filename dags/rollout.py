from airflow.sdk import DAG, Context, Param

from longhist.dags.tasks.forms import flags, model_version
from longhist.dags.tasks.graph import command, longhist_dag, switch_version
from longhist.jobs.config import Config


def promote(config: Config) -> DAG:
    form = {
        "model_version": model_version(),
        "beside": Param(False, type="boolean", title="Beside", description="Serve it, but keep the live version."),
        "force": Param(False, type="boolean", title="Force", description="Even if untrained, or worse than the live."),
    }
    about = "Encode and publish everyone for a model version, then make it live."
    with longhist_dag(config, "promote", about, params=form) as dag:
        switch_version(config, "promote", lambda context: [*_chosen(context), *flags(context, "beside", "force")])
    return dag


def rollback(config: Config) -> DAG:
    with longhist_dag(config, "rollback", "Refresh the previous model version, and make it live again.") as dag:
        switch_version(config, "rollback", lambda context: [])
    return dag


def retire(config: Config) -> DAG:
    form = {"model_version": model_version()}
    with longhist_dag(config, "retire", "Stop serving a model version.", params=form) as dag:
        command(config, "retire", _chosen)
    return dag


def _chosen(context: Context) -> list[str]:
    return [context["params"]["model_version"]]

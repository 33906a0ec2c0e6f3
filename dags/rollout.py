from airflow.sdk import DAG, Context, Param

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.forms import flags, model_version, texts
from longhist.dags.tasks.graph import promote_version, switch_after
from longhist.dags.tasks.output import Report
from longhist.jobs.config import Config

PROMOTE_DOCS = """\
Encode and publish everyone for a model version, then make it live.

The retrain DAG's `train_all_days` names the version. The live one changes in a single step at the very end, so a red or
stopped run leaves the ranker as it was. Trigger it again to go on where it stopped.

If `check` is red, the version is worse than the live one, or Redis has no room for it, and nothing was encoded.
The old version stays served, for a rollback, until you run the retire DAG.
"""
ROLLBACK_DOCS = """\
Make the previous model version live again, and refresh it.

If that version is still served, the first task makes it live at once, and the others only refresh it. If it was
retired, it goes live at the end, once everyone is encoded again.

It has no form. A second run stays on that version: to go further back, give that version to the promote DAG.
"""
RETIRE_DOCS = """\
Stop serving a model version.

This frees its memory in Redis, and refreshes no longer encode for it. **A ranker that still asks for it gets errors.**
The live version cannot be retired. The promote DAG brings a retired version back.
"""


def promote(config: Config) -> DAG:
    form = {
        "model_version": model_version(),
        "beside": Param(False, type="boolean", title="Beside", description="Serve it, but keep the live version."),
        "force": Param(False, type="boolean", title="Force", description="Even if untrained, or worse than the live."),
    }
    with longhist_dag(config, "promote", PROMOTE_DOCS, params=form) as dag:
        promote_version(config, lambda context: [*_chosen(context), *flags(context, "beside", "force")])
    return dag


def rollback(config: Config) -> DAG:
    with longhist_dag(config, "rollback", ROLLBACK_DOCS) as dag:
        check = command(config, "rollback", ["--if-served"], task_id="check", describe=_switched_or_not)
        switch_after(config, check, "rollback", lambda context: [])
    return dag


def retire(config: Config) -> DAG:
    with longhist_dag(config, "retire", RETIRE_DOCS, params={"model_version": model_version()}) as dag:
        command(config, "retire", _chosen)
    return dag


def _chosen(context: Context) -> list[str]:
    return texts(context, "model_version")


def _switched_or_not(rollback: Report) -> str:
    version = rollback["model_version"]
    if rollback["live"] == version:
        return f"{version} is live again. The next tasks only refresh it."
    return f"{version} is not in Redis. {rollback['live']} stays live until the last task."

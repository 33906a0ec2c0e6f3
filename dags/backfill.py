from airflow.sdk import DAG, Context, Param
from airflow.sdk.exceptions import AirflowSkipException

from longhist.dags.tasks.forms import flags, text_list
from longhist.dags.tasks.graph import command, longhist_dag, refresh_after
from longhist.jobs.config import Config


def backfill(config: Config) -> DAG:
    form = {
        "from": Param(type="string", format="date", title="First day", description="A UTC day."),
        "to": Param(type="string", format="date", title="Last day", description="A UTC day, which is included."),
        "retract": text_list("Files to withdraw", "Globs, one to a line. What these files delivered is dropped."),
        "dry_run": Param(False, type="boolean", title="Dry run", description="Only show what would change."),
    }
    about = "Read again the files that hold events of some days, and refresh whom that changes."
    with longhist_dag(config, "backfill", about, params=form) as dag:
        load = command(config, "backfill", lambda context: [*flags(context, *form), "--no-refresh"])
        refresh_after(config, load, merge=False, plan_arguments=_skip_a_dry_run)
    return dag


def _skip_a_dry_run(context: Context) -> list[str]:
    if context["params"]["dry_run"]:
        raise AirflowSkipException("A dry run changes nothing.")
    return []

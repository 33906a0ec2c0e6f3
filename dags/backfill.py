from airflow.sdk import DAG, Context, Param

from longhist.dags.tasks.command import report_of
from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.exceptions import AirflowSkipException
from longhist.dags.tasks.forms import flags, text_list
from longhist.dags.tasks.graph import refresh_after
from longhist.jobs.config import Config

DOCS = """\
Read again the files that hold events of some days, and refresh whom that changes.

Use it after log files were corrected, or a mapping was changed. New files need no backfill: the daily DAG reads them.

1. Trigger it with **Dry run**, and read in the log of `backfill` what would be added and dropped.
2. Trigger it again without.

**Files to withdraw** is for files that should never have been read. If the form is refused, nothing is changed, and
the other tasks do not run.
"""


def backfill(config: Config) -> DAG:
    withdraw = "Globs, one to a line. What they delivered on these days is dropped, until the days' next backfill."
    form = {
        "from": Param(type="string", format="date", title="First day", description="A UTC day."),
        "to": Param(type="string", format="date", title="Last day", description="A UTC day, which is included."),
        "retract": text_list("Files to withdraw", withdraw),
        "dry_run": Param(False, type="boolean", title="Dry run", description="Only show what would change."),
    }
    with longhist_dag(config, "backfill", DOCS, params=form) as dag:
        load = command(config, "backfill", lambda context: [*flags(context, *form), "--no-refresh"])
        refresh_after(config, load, merge=False, plan_options=_skip_unless_loaded)
    return dag


def _skip_unless_loaded(context: Context) -> list[str]:
    if context["params"]["dry_run"]:
        raise AirflowSkipException("A dry run changes nothing.")
    if not report_of("backfill", context):
        raise AirflowSkipException("The backfill did not run to its end, so there is nothing to refresh.")
    return []

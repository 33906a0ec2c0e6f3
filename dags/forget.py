from airflow.sdk import DAG, Context, Param

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.forms import flags, text_list, texts
from longhist.jobs.config import Config

DOCS = """\
Erase users from Redis and from every table.

Give each user as `puid:42` (an account) or `uniq:abc` (a device), in a file or in the form. **It cannot be undone.**

When the run is green, the ranker no longer sees them. The weekly DAG then removes their bytes; the task's log says by
when, and what lies beyond longhist's reach, such as the raw logs. If one line is wrong, nobody is erased.
"""


def forget(config: Config) -> DAG:
    in_a_file = "The path of a file with one user to a line. This way Airflow never sees who they are."
    typed = "One to a line, such as puid:42. No log shows them, but Airflow's database keeps what a form held."
    form = {
        "from_file": Param(None, type=["string", "null"], title="File of users", description=in_a_file),
        "users": text_list("Users", typed),
    }
    with longhist_dag(config, "forget", DOCS, params=form) as dag:
        command(config, "forget", _options)
    return dag


def _options(context: Context) -> list[str]:
    return [*flags(context, "from_file"), "--", *texts(context, "users")]

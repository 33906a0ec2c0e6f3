from airflow.sdk import DAG, Context, Param

from longhist.dags.tasks.forms import flags, text_list
from longhist.dags.tasks.graph import command, longhist_dag
from longhist.jobs.config import Config


def forget(config: Config) -> DAG:
    in_a_file = "The path of a file with one user to a line. This way Airflow never sees who they are."
    typed = "One to a line, such as puid:42. No log shows them, but Airflow's database keeps what a form held."
    form = {
        "from_file": Param(None, type=["string", "null"], title="File of users", description=in_a_file),
        "users": text_list("Users", typed, pattern="^(puid|uniq):.+"),
    }
    with longhist_dag(config, "forget", "Erase users from Redis and from every table.", params=form) as dag:
        command(config, "forget", _arguments)
    return dag


def _arguments(context: Context) -> list[str]:
    return [*flags(context, "from_file"), "--", *(context["params"]["users"] or [])]

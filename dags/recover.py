from airflow.sdk import DAG, Context, Param

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.exceptions import AirflowFailException
from longhist.jobs.config import Config

DOCS = """\
Make Redis follow this warehouse, after the warehouse was restored from a backup or moved.

Run it when other DAGs fail with an error that names `longhist recover`. An emptied Redis needs only the daily DAG.

It takes back from Redis the erasures that the restore lost, then may empty Redis and fill it again.
**The ranker's reads fail until it has ended.**
Never run it from a copy of a warehouse that is still in use: the copy would take over Redis.
"""


def recover(config: Config) -> DAG:
    about = "It is not a copy of one that is still in use."
    form = {"confirm": Param(False, type="boolean", title="This warehouse is the real one", description=about)}
    with longhist_dag(config, "recover", DOCS, params=form) as dag:
        command(config, "recover", _if_confirmed)
    return dag


def _if_confirmed(context: Context) -> list[str]:
    if not context["params"]["confirm"]:
        raise AirflowFailException("Nothing was changed. Read this DAG's docs, then tick the box in its form.")
    return []

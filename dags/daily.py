from airflow.sdk import DAG, Asset

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.graph import refresh_after
from longhist.jobs.config import Config

DOCS = """\
Read new logs, and refresh new users, users who clicked and users whose past changed.

It is safe to trigger, clear or stop at any time. It also refills a Redis that has been emptied.
`encode` is skipped when nobody needs it.

| red task | means | what to do |
|---|---|---|
| `ingest` | A file was refused. The others were read and refreshed. | Mend or remove the file that it names. |
| `plan` | Usually, no model version is served yet. | Run the retrain DAG, then the promote DAG. |
| `publish` | Redis is down or full. The ranker keeps the vectors that Redis has. | Mend Redis, and clear the task. |
| `status` | The refresh worked, but something is overdue. | Follow the error's advice. |
"""


def daily(config: Config) -> DAG:
    schedule: object = config.airflow.daily_schedule
    if asset := config.airflow.daily_asset:
        schedule = [Asset.ref(uri=asset) if "://" in asset else Asset.ref(name=asset)]
    with longhist_dag(config, "daily", DOCS, schedule=schedule) as dag:
        refresh_after(config, command(config, "ingest"))
    return dag

from airflow.sdk import DAG

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.jobs.config import Config

DOCS = """\
Are the vectors fresh now, and which model version is live?

Runs every hour. Trigger it for an answer at once: it changes nothing.

| the run is | means |
|---|---|
| green | Nothing is overdue. The task's log ends with the live version, its coverage and its vectors' age. |
| red | Something is overdue, or Redis does not hold what it should. The task's error says what, and what to do. |

The log also lists each source and each served version, with any warnings.
"""


def status(config: Config) -> DAG:
    schedule = config.airflow.status_schedule
    # It only reads, and an alarm that starts out switched off would stay so.
    with longhist_dag(config, "status", DOCS, schedule=schedule, is_paused_upon_creation=False) as dag:
        command(config, "status")
    return dag

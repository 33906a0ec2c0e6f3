from airflow.sdk import DAG, TriggerRule

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.graph import refresh_after
from longhist.jobs.config import Config

DOCS = """\
Read new logs, refresh everyone, check Redis against the plain model, and tidy the warehouse.

**Keep it switched on.** Vectors expire unless it renews them, and `upkeep` is what removes forgotten users' bytes.
It is safe to trigger, clear or stop at any time. Its first tasks are those of the daily DAG.

| red task | means | what to do |
|---|---|---|
| `audit` | Vectors in Redis differ from the plain model's. | Tell the model's owners, with the task's log. |
| `upkeep` | The warehouse was not tidied, so erasures may be late. | Mend what the error names, and clear the task. |
"""


def weekly(config: Config) -> DAG:
    with longhist_dag(config, "weekly", DOCS, schedule=config.airflow.weekly_schedule) as dag:
        publish = refresh_after(config, command(config, "ingest"), plan_options=["--full"])
        publish >> command(config, "audit")
        # Erased users' bytes are due to go whether or not the refresh worked.
        publish >> command(config, "upkeep", trigger_rule=TriggerRule.ALL_DONE)
    return dag

from airflow.sdk import DAG, TriggerRule

from longhist.dags.tasks.graph import command, longhist_dag, refresh_after
from longhist.jobs.config import Config


def weekly(config: Config) -> DAG:
    about = "Read new logs, refresh everyone, check Redis against the plain model, and tidy the warehouse."
    with longhist_dag(config, "weekly", about, schedule=config.airflow.weekly_schedule) as dag:
        publish = refresh_after(config, command(config, "ingest"), plan_arguments=["--full"])
        publish >> command(config, "audit")
        # Erased users' bytes are due to go whether or not the refresh worked.
        publish >> command(config, "upkeep", trigger_rule=TriggerRule.ALL_DONE)
    return dag

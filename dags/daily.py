from airflow.sdk import DAG, Asset

from longhist.dags.tasks.graph import command, longhist_dag, refresh_after
from longhist.jobs.config import Config


def daily(config: Config) -> DAG:
    airflow = config.airflow
    schedule = [Asset(airflow.daily_asset)] if airflow.daily_asset else airflow.daily_schedule
    about = "Read new logs, and refresh new users, users who clicked and users whose past changed."
    with longhist_dag(config, "daily", about, schedule=schedule) as dag:
        refresh_after(config, command(config, "ingest"))
    return dag

from airflow.sdk import DAG, Asset

from longhist.dags.tasks.graph import command, longhist_dag, refresh_after
from longhist.jobs.config import Config


def daily(config: Config) -> DAG:
    schedule: object = config.airflow.daily_schedule
    if asset := config.airflow.daily_asset:
        schedule = [Asset.ref(uri=asset) if "://" in asset else Asset.ref(name=asset)]
    about = "Read new logs, and refresh new users, users who clicked and users whose past changed."
    with longhist_dag(config, "daily", about, schedule=schedule) as dag:
        refresh_after(config, command(config, "ingest"))
    return dag

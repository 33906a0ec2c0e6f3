from airflow.sdk import DAG, Asset, AssetWatcher

from longhist.dags.tasks.graph import command, longhist_dag
from longhist.dags.tasks.trigger import PendingClicks
from longhist.jobs.config import Config


def click(config: Config) -> DAG:
    name = f"{config.name}_clicks"
    clicks = Asset(name, watchers=[AssetWatcher(name=name, trigger=PendingClicks.of(config))])
    with longhist_dag(config, "click", "Refresh the users who clicked.", schedule=[clicks]) as dag:
        # The trigger starts another run for as long as users are pending. A retry would only make that one wait.
        command(config, "refresh", ["--clicks"], retries=0, priority_weight=1000)
    return dag

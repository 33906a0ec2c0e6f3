from airflow.sdk import DAG, Asset, AssetWatcher

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.trigger import PendingClicks
from longhist.jobs.config import Config

DOCS = """\
Refresh the users who clicked.

It starts by itself when the ranker reports a click, so leave it switched on. A red run loses nothing: its users stay
queued in Redis, and another run starts within a minute. If no runs start, check that Airflow's triggerer is up and
can reach Redis. The status DAG turns red when clicks wait too long.
"""


def click(config: Config) -> DAG:
    name = f"{config.name}_clicks"
    clicks = Asset(name, watchers=[AssetWatcher(name=name, trigger=PendingClicks.of(config))])
    with longhist_dag(config, "click", DOCS, schedule=[clicks]) as dag:
        # The trigger starts another run for as long as users are pending. A retry would only make that one wait.
        command(config, "refresh", ["--clicks"], retries=0, priority_weight=1000)
    return dag

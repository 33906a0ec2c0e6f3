from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, AssetWatcher

from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.graph import plan_and_encode
from longhist.dags.tasks.output import Report
from longhist.dags.tasks.trigger import PendingClicks
from longhist.jobs.config import Config

DOCS = """\
Refresh the users who clicked.

It starts by itself when the ranker reports a click, so leave it switched on. A red run loses nothing: its users stay
queued in Redis, and another run starts within a minute. If no runs start, check that Airflow's triggerer is up and
can reach Redis. The status DAG turns red when clicks wait too long.

Usually only `refresh` runs. When more users wait than it can handle in about a minute, `plan` and `encode` share them
out as the daily DAG does, and the next runs publish them.
"""
PRIORITY = 1000  # ahead of the shards of other DAGs that wait for a worker or a GPU


def click(config: Config) -> DAG:
    name = f"{config.name}_clicks"
    clicks = Asset(name, watchers=[AssetWatcher(name=name, trigger=PendingClicks.of(config))])
    with longhist_dag(config, "click", DOCS, schedule=[clicks]) as dag:
        # The trigger starts another run for as long as users are pending. A retry would only make that one wait.
        dag.default_args |= {"retries": 0, "priority_weight": PRIORITY}
        refresh = command(config, "refresh", ["--clicks"], returns=_backlog)
        # Mapped over an empty list, this skips all that follows it without taking a worker, so the run ends at once.
        backlog = EmptyOperator.partial(task_id="backlog").expand(doc=refresh.output)
        backlog >> plan_and_encode(config, ["--clicks"])[0]
    return dag


def _backlog(refresh: Report) -> list[str]:
    return [f"{users:,} users are waiting."] if (users := refresh.get("backlog")) else []

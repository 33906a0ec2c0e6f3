"""When things run, and in what order. A DAG file calls `build_dags`; `longhist init` writes one."""

from pathlib import Path

from airflow.sdk import DAG

from longhist.dags import backfill, click, daily, forget, recover, retrain, rollout, status, weekly
from longhist.dags.tasks.placement import check_pods
from longhist.jobs.config import load_config
from longhist.jobs.errors import UsageError

__all__ = ["build_dags"]

BUILDERS = (
    *(daily.daily, weekly.weekly, click.click, retrain.retrain, status.status),
    *(backfill.backfill, rollout.promote, rollout.rollback, rollout.retire, forget.forget, recover.recover),
)
SCHEDULED = ("daily", "weekly", "retrain", "status")


def build_dags(config_file: str | Path, *, scheduled: bool = True) -> dict[str, DAG]:
    """Every DAG of one config, by its id. Unless `scheduled`, only clicks and people start runs."""
    config = load_config(config_file)
    check_pods(config)
    if config.airflow.redis_connection and "url" in config.redis.model_fields_set:
        raise UsageError(f"{config.file}: redis.url and airflow.redis_connection both name a Redis. Set only one.")
    if not scheduled:
        unscheduled = dict.fromkeys(["daily_asset", *(f"{dag}_schedule" for dag in SCHEDULED)])
        config = config.model_copy(update={"airflow": config.airflow.model_copy(update=unscheduled)})
    return {dag.dag_id: dag for dag in (build(config) for build in BUILDERS)}

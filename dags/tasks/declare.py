"""Declaring a DAG, and a task, from the config."""

import inspect
import pkgutil
from typing import Any

from airflow.sdk import DAG, BaseOperator, XComArg

from longhist.dags.tasks.command import Arguments, Command
from longhist.dags.tasks.exceptions import AirflowTimetableInvalid
from longhist.dags.tasks.placement import node_pool, queueing
from longhist.dags.tasks.process import ProcessCommand
from longhist.jobs.config import Config
from longhist.jobs.config.section import nearest, parse_duration
from longhist.jobs.errors import UsageError


def longhist_dag(config: Config, name: str, docs: str, *, schedule: Any = None, **options: Any) -> DAG:
    """`docs` is the Markdown of the UI's docs panel. Its first line is the DAG's description."""
    # A run of a paused DAG waits for ever, which nobody should find out during a rollback.
    options.setdefault("is_paused_upon_creation", None if schedule else False)
    dag = DAG(
        dag_id=f"{config.name}_{name}",
        description=docs.partition("\n")[0],
        doc_md=docs,
        schedule=schedule or None,
        catchup=False,
        max_active_runs=1,
        # Shards are capped by their pool, or by `parallel_processes`.
        max_active_tasks=max(16, config.encode.shards, config.redis.publish_shards),
        default_args=_default_args(config),
        tags={"longhist", config.name},
        **options,
    )
    try:
        dag.timetable.validate()
    except (AirflowTimetableInvalid, ValueError) as error:
        raise UsageError(f"{config.file}: airflow.{name}_schedule: {error}") from None
    return dag


def command(config: Config, name: str, options: Arguments = (), **overrides: Any) -> Command:
    """A task that runs `longhist NAME OPTIONS`."""
    operator, arguments = _operator(config, name)
    return operator(options=options, **arguments | overrides)


def mapped_command(config: Config, name: str, each: XComArg | list[list[str]], **overrides: Any) -> Any:
    """A task that runs `longhist NAME OPTIONS` for each list of options in `each`."""
    operator, arguments = _operator(config, name)
    return operator.partial(**arguments | overrides).expand(options=each)


def _operator(config: Config, name: str) -> tuple[type[Command], dict[str, Any]]:
    arguments = {
        "task_id": name,
        "command": name,
        "config_path": str(config.file),
        "execution_timeout": config.airflow.timeout(name),
        **queueing(config, name),
    }
    if node_pool(config, name) is None:
        return ProcessCommand, arguments
    # Only an Airflow that runs pods needs the Kubernetes provider, or pays for its import.
    from longhist.dags.tasks.pod import PodCommand

    return PodCommand, arguments | PodCommand.arguments_for(config, name)


def _default_args(config: Config) -> dict[str, Any]:
    """Parse durations and callbacks, which TOML holds as text. Refuse unknown keys, which Airflow would ignore."""
    known = inspect.signature(BaseOperator.__init__).parameters
    arguments = {"retries": config.airflow.retries, "retry_delay": config.airflow.retry_delay, "owner": config.name}
    for key, value in config.airflow.default_args.items():
        try:
            if key not in known:
                raise ValueError(f"unknown key. {nearest(key, known)}")
            if key == "execution_timeout":
                raise ValueError("each command has its own. Set it under [airflow.timeouts].")
            if key.endswith("_callback"):
                value = [pkgutil.resolve_name(path) for path in ([value] if isinstance(value, str) else value)]
            arguments[key] = parse_duration(value) if key.endswith("_delay") else value
        except (AttributeError, ImportError, ValueError) as error:
            raise UsageError(f"{config.file}: airflow.default_args.{key}: {error}") from None
    return arguments

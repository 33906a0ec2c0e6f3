"""Declaring DAGs and tasks, and the stretches of graph that several DAGs share."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context, TriggerRule
from airflow.sdk.exceptions import AirflowTimetableInvalid

from longhist.dags.tasks.command import Arguments, Command, Plan, report_of
from longhist.dags.tasks.placement import queueing
from longhist.jobs.config import Config
from longhist.jobs.config.section import nearest, parse_duration
from longhist.jobs.errors import UsageError


def longhist_dag(config: Config, name: str, description: str, *, schedule: Any = None, **options: Any) -> DAG:
    dag = DAG(
        dag_id=f"{config.name}_{name}",
        description=description,
        schedule=schedule or None,
        catchup=False,
        # A run of a paused DAG waits for ever, which nobody should find out during a rollback.
        is_paused_upon_creation=None if schedule else False,
        max_active_runs=1,
        # Shards are capped by their pool, or by `parallel_processes`.
        max_active_tasks=max(16, config.encode.shards),
        default_args=_default_args(config),
        tags={"longhist", config.name},
        **options,
    )
    try:
        dag.timetable.validate()
    except (AirflowTimetableInvalid, ValueError) as error:
        raise UsageError(f"{config.file}: airflow.{name}_schedule: {error}") from None
    return dag


def command(
    config: Config, name: str, arguments: Arguments = (), *, kind: type[Command] = Command, **options: Any
) -> Command:
    """A task that runs `longhist NAME ARGUMENTS`."""
    return kind(arguments=arguments, **_operator_args(config, name) | options)


def refresh_after(config: Config, load: Command, *, merge: bool = True, plan_arguments: Arguments = ()) -> Command:
    """Refresh the vectors after `load` has read logs, and report on them. Returns `publish`.

    If `load` refuses a file, the others have landed, so the refresh goes on. `status` then turns the run red.
    """
    publish = command(config, "publish")
    if merge:
        first = command(config, "merge", trigger_rule=TriggerRule.ALL_DONE)
        first >> _encode_shards(config, plan_arguments, publish)
    else:
        first = _encode_shards(config, plan_arguments, publish, trigger_rule=TriggerRule.ALL_DONE)
    load >> first
    [load, publish] >> command(config, "status")
    return publish


def switch_version(config: Config, name: str, arguments: Callable[[Context], list[str]]) -> Command:
    """check >> plan >> encode >> `name`, so that a refused version costs no GPU hours. Returns `check`."""

    def for_everyone(context: Context) -> list[str]:
        return ["--full", f"--model={report_of('check', context)['model_version']}"]

    def as_planned(context: Context) -> list[str]:
        return [*arguments(context), f"--cutoff={report_of('plan', context)['cutoff']}"]

    check = command(config, name, lambda context: [*arguments(context), "--dry-run"], task_id="check")
    check >> _encode_shards(config, for_everyone, command(config, name, as_planned))
    return check


def _encode_shards(config: Config, plan_arguments: Arguments, then: Command, **plan_options: Any) -> Command:
    """plan >> a task for each shard with work >> `then`, which also runs when there is none. Returns `plan`."""
    plan = command(config, "plan", plan_arguments, kind=Plan, **plan_options)
    shards = Command.partial(**_operator_args(config, "encode")).expand(arguments=plan.output)
    then.trigger_rule = TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS
    then.set_upstream([plan, shards])
    return plan


def _operator_args(config: Config, name: str) -> dict[str, Any]:
    return {
        "task_id": name,
        "command": name,
        "config_file": str(config.file),
        "execution_timeout": config.airflow.timeout(name),
        **queueing(config, name),
    }


def _default_args(config: Config) -> dict[str, Any]:
    """TOML has neither durations nor functions, so those come as text. Airflow would ignore a misspelt key."""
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

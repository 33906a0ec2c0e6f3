"""The sequences of tasks that several DAGs share."""

from collections.abc import Callable
from typing import Any

from airflow.sdk import Context, TriggerRule

from longhist.dags.tasks.command import Arguments, Command, report_of
from longhist.dags.tasks.declare import command, mapped_command
from longhist.dags.tasks.output import Report
from longhist.jobs.config import Config


def refresh_after(config: Config, load: Command, *, merge: bool = True, plan_options: Arguments = ()) -> Command:
    """Refresh the vectors after `load` has read logs, and report on them. Returns `publish`.

    If `load` refuses a file, the others have landed, so the refresh goes on. `status` then turns the run red.
    """
    publish = command(config, "publish")
    if merge:
        first = command(config, "merge", trigger_rule=TriggerRule.ALL_DONE)
        first >> _encode_shards(config, plan_options, publish)
    else:
        first = _encode_shards(config, plan_options, publish, trigger_rule=TriggerRule.ALL_DONE)
    load >> first
    [load, publish] >> command(config, "status")
    return publish


def promote_version(config: Config, options: Callable[[Context], list[str]]) -> tuple[Command, Command]:
    """Check a version first, so that a refused one costs no GPU hours. Returns the first task and the last."""
    check = command(config, "promote", lambda run: [*options(run), "--dry-run"], task_id="check", describe=passed_gate)
    return check, switch_after(config, check, "promote", options)


def switch_after(config: Config, check: Command, name: str, options: Callable[[Context], list[str]]) -> Command:
    """export >> plan >> encode >> `name`, for the version that `check` reports. Returns the last."""

    def version(context: Context) -> str:
        return str(report_of(check.task_id, context)["model_version"])

    def as_planned(context: Context) -> list[str]:
        return [*options(context), f"--cutoff={report_of('plan', context)['cutoff']}"]

    # `promote` would export the version itself, but a catalog needs Spark, which GPU pods lack.
    export = command(config, "export", lambda context: [version(context)])
    switch = command(config, name, as_planned)
    check >> export >> _encode_shards(config, lambda context: ["--full", f"--model={version(context)}"], switch)
    return switch


def passed_gate(gate: Report) -> str:
    return f"{gate['model_version']} may be promoted."


def _encode_shards(config: Config, plan_options: Arguments, then: Command, **plan_overrides: Any) -> Command:
    """plan >> a task for each shard with work >> `then`, which also runs when there is none. Returns `plan`."""
    plan = command(config, "plan", plan_options, returns=_shard_options, **plan_overrides)
    then.trigger_rule = TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS
    then.set_upstream([plan, mapped_command(config, "encode", plan.output)])
    return plan


def _shard_options(plan: Report) -> list[list[str]]:
    return [[f"--plan={plan['plan']}", f"--shard={shard}"] for shard in plan["shards"]]

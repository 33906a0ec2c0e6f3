"""The sequences of tasks that several DAGs share."""

from collections.abc import Callable
from typing import Any

from airflow.sdk import Context, TriggerRule

from longhist.dags.tasks.command import Arguments, Command, report_of
from longhist.dags.tasks.declare import command, mapped_command
from longhist.dags.tasks.output import Report
from longhist.jobs.config import Config

AFTER_ENCODING = TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS
"""For the task after `plan` and `encode`. It must also run when no shard has work, and `encode` is skipped."""


def refresh_after(config: Config, load: Command, *, merge: bool = True, plan_options: Arguments = ()) -> Any:
    """Refresh the vectors after `load` has read logs, and report on them. Returns `publish`.

    If `load` refuses a file, the others have landed, so the refresh goes on. `status` then turns the run red.
    """
    plan, encode = plan_and_encode(config, plan_options)
    if merge:
        load >> command(config, "merge", trigger_rule=TriggerRule.ALL_DONE) >> plan
    else:
        plan.trigger_rule = TriggerRule.ALL_DONE
        load >> plan
    publish = [plan, encode] >> _publish(config)
    [load, publish] >> command(config, "status")
    return publish


def promote_version(config: Config, options: Callable[[Context], list[str]]) -> tuple[Command, Command]:
    """Check a version first, so that a refused one costs no GPU hours. Returns the first task and the last."""
    check = command(config, "promote", lambda run: [*options(run), "--dry-run"], task_id="check", describe=passed_gate)
    return check, switch_after(config, check, "promote", options)


def switch_after(config: Config, check: Command, name: str, options: Callable[[Context], list[str]]) -> Command:
    """export >> plan >> encode >> `name`, for the version that `check` reports. Returns the last.

    With `publish_shards`, `serve` and the shards of `publish` come before it, and it only makes the version live.
    """

    def version(context: Context) -> str:
        return str(report_of(check.task_id, context)["model_version"])

    def cutoff(context: Context) -> str:
        return f"--cutoff={report_of('plan', context)['cutoff']}"

    # `promote` would export the version itself, but a catalog needs Spark, which GPU pods lack.
    export = command(config, "export", lambda context: [version(context)])
    plan, encode = plan_and_encode(config, lambda context: ["--full", f"--model={version(context)}"])
    check >> export >> plan
    if config.redis.publish_shards == 1:
        switch = command(
            config, name, lambda context: [*options(context), cutoff(context)], trigger_rule=AFTER_ENCODING
        )
        [plan, encode] >> switch
        return switch

    serve = command(
        config,
        "promote",
        # --force, since `check` has applied the gate.
        lambda context: [version(context), "--force", "--beside", "--no-publish", cutoff(context)],
        task_id="serve",
        trigger_rule=AFTER_ENCODING,
        describe=lambda served: f"{served['model_version']} is encoded, and ready to be published.",
        returns=lambda served: [[f"--model={served['model_version']}", *shard] for shard in _publish_shards(config)],
    )
    switch = command(config, name, lambda context: [*options(context), "--no-publish", cutoff(context)])
    [plan, encode] >> serve
    mapped_command(config, "publish", serve.output) >> switch
    return switch


def passed_gate(gate: Report) -> str:
    return f"{gate['model_version']} may be promoted."


def plan_and_encode(config: Config, options: Arguments) -> tuple[Command, Any]:
    """`plan`, and an `encode` for each shard that has work."""
    plan = command(config, "plan", options, returns=_shard_options)
    return plan, mapped_command(config, "encode", plan.output)


def _publish(config: Config) -> Any:
    if config.redis.publish_shards == 1:
        return command(config, "publish", trigger_rule=AFTER_ENCODING)
    return mapped_command(config, "publish", _publish_shards(config), trigger_rule=AFTER_ENCODING)


def _publish_shards(config: Config) -> list[list[str]]:
    return [[f"--shard={shard}/{config.redis.publish_shards}"] for shard in range(config.redis.publish_shards)]


def _shard_options(plan: Report) -> list[list[str]]:
    return [[f"--plan={plan['plan']}", f"--shard={shard}"] for shard in plan["shards"]]

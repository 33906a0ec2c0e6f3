"""Commands that take timelines to Redis."""

import re
from datetime import datetime
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import CUTOFF, DEVICE, command
from longhist.jobs.errors import UsageError

if TYPE_CHECKING:
    from longhist.jobs.config import Config

FULL = click.option("--full", is_flag=True, help="Everyone whose history has changed, as the weekly DAG does.")


MODEL = click.option("--model", metavar="VERSION", help="[default: every served version]")


@command(pins=True)
@FULL
@CUTOFF
@MODEL
@click.option("--clicks", is_flag=True, help="Only the users in the click queue, when it is too long for one process.")
def plan(config: "Config", full: bool, cutoff: datetime | None, model: str | None, clicks: bool) -> object:
    """Pin a cutoff and the timelines, and deal the users who are due into shards."""
    from longhist.jobs.ingest.spark import Spark
    from longhist.jobs.refresh.clicks import queued_users
    from longhist.jobs.refresh.cutoffs import refuse_past_cutoff, start_run
    from longhist.jobs.refresh.plan import plan
    from longhist.jobs.warehouse import Warehouse

    if full and clicks:
        raise UsageError("Give --full or --clicks, not both.")
    warehouse = Warehouse(config)
    run = start_run(config, warehouse, full=full or clicks, cutoff=cutoff, model=model)
    if cutoff:
        refuse_past_cutoff(warehouse, run)
    with Spark(config) as spark:
        return plan(spark, config, warehouse, run, queued_users(config, warehouse) if clicks else None)


def shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise ValueError(f'"{text}" is not I/N with I from 0 to N-1, such as 0/8.')
    return int(match[1]), int(match[2])


@command(pins=True)
@FULL
@CUTOFF
@MODEL
@click.option("--shard", type=shard, metavar="I/N", help="Only this share of the users; I counts from 0.")
@click.option("--plan", metavar="ID", help="Take the cutoff, models and shards from `longhist plan`.")
@DEVICE
def encode(
    config: "Config",
    full: bool,
    cutoff: datetime | None,
    model: str | None,
    shard: tuple[int, int] | None,
    plan: str | None,
    device: str | None,
) -> object:
    """Encode the users who are due into `vectors`."""
    from longhist.jobs.refresh.cutoffs import refuse_past_cutoff, start_run
    from longhist.jobs.refresh.encode import encode
    from longhist.jobs.refresh.shards import ShardPlan, unplanned_shard
    from longhist.jobs.warehouse import Warehouse

    warehouse = Warehouse(config)
    index, count = shard or (0, 1)
    if plan is not None:
        if full or cutoff or model:
            raise UsageError("A plan has its own --full, --cutoff and --model. Give them to `longhist plan`.")
        return ShardPlan.load(warehouse, plan).encode(config, warehouse, index, count, device)
    run = start_run(config, warehouse, full=full, cutoff=cutoff, model=model)
    if cutoff:
        refuse_past_cutoff(warehouse, run)
    ranges = unplanned_shard(warehouse, run, index, count, fixed_cutoff=cutoff is not None)
    return encode(config, warehouse, run, ranges, device)


@command(pins=True)
@MODEL
@click.option("--shard", type=shard, metavar="I/N", help="Only this share of the users; I counts from 0.")
def publish(config: "Config", model: str | None, shard: tuple[int, int] | None) -> object:
    """Commit what `encode` has finished, and write every served vector to Redis."""
    from longhist.jobs.refresh.publish import publish_and_check
    from longhist.jobs.warehouse import Warehouse

    return publish_and_check(config, Warehouse(config), model, shard or (0, 1))


@command(pins=True)
@FULL
@click.option("--clicks", is_flag=True, help="Only the users named to `notify_click`, with no ingest.")
@CUTOFF
@DEVICE
def refresh(config: "Config", full: bool, clicks: bool, cutoff: datetime | None, device: str | None) -> object:
    """Ingest, merge, encode and publish, without Airflow."""
    from longhist.jobs.refresh.clicks import refresh_clicks
    from longhist.jobs.refresh.refresh import refresh
    from longhist.jobs.warehouse import Warehouse

    if full and clicks:
        raise UsageError("Give --full or --clicks, not both.")
    if clicks:
        return refresh_clicks(config, Warehouse(config), cutoff=cutoff, device=device)
    return refresh(config, Warehouse(config), full=full, cutoff=cutoff, device=device)

"""The command that trains a model."""

import sys
from datetime import datetime
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import DEVICE, command, utc_time

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command()
@click.option("--until", type=utc_time, metavar="TIME", help="[default: hold out the newest 20%, at most 14 days]")
@click.option("--all-days", is_flag=True, help="Hold nothing out, as for the last step before serving.")
@click.option("--continue-from", metavar="VERSION", help='Go on from this version, or "live", on the newer days.')
@click.option("--pretrained-by", metavar="VERSION", help="Only fine-tune, from this version's pre-training.")
@click.option("--untrained", is_flag=True, help="Random weights, for load tests.")
@DEVICE
def train(
    config: "Config",
    until: datetime | None,
    all_days: bool,
    continue_from: str | None,
    pretrained_by: str | None,
    untrained: bool,
    device: str | None,
) -> object:
    """Train a new model version on the timelines. After a kill, the same command resumes."""
    from longhist.jobs.training.train import make_untrained, train
    from longhist.jobs.warehouse import Warehouse

    if untrained:
        return make_untrained(config, Warehouse(config))
    report = train(
        config,
        Warehouse(config),
        until=until,
        all_days=all_days,
        continue_from=continue_from,
        pretrained_by=pretrained_by,
        device=device,
    )
    return report or sys.exit(0)

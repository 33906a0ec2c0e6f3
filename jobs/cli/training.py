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
@click.option("--pretrained-by", metavar="VERSION", help="Only fine-tune, from this version's pre-training.")
@click.option("--untrained", is_flag=True, help="Random weights, for load tests.")
@DEVICE
def train(
    config: "Config", until: datetime | None, pretrained_by: str | None, untrained: bool, device: str | None
) -> object:
    """Train a new model version on the timelines. After a kill, the same command resumes."""
    from longhist.jobs.training.train import make_untrained, train
    from longhist.jobs.warehouse import Warehouse

    if untrained:
        return make_untrained(config, Warehouse(config))
    return train(config, Warehouse(config), until=until, pretrained_by=pretrained_by, device=device) or sys.exit(0)

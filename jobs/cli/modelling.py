"""Commands that train a model and put it to use."""

import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.frame import DEVICE, command, utc_time
from longhist.jobs.errors import UsageError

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
    from longhist.jobs.train import make_untrained, train
    from longhist.jobs.warehouse import Warehouse

    if untrained:
        return make_untrained(config, Warehouse(config))
    return train(config, Warehouse(config), until=until, pretrained_by=pretrained_by, device=device) or sys.exit(0)


@command()
@click.option("--model", metavar="VERSION", required=True)
@click.option("--from", "start", type=utc_time, metavar="TIME", required=True)
@click.option("--to", "end", type=utc_time, metavar="TIME", help="Not included.  [default: the newest impression]")
@click.option("--out", metavar="FILE", required=True, help="A Parquet file: a path or a URI.")
@click.option("--vector-age", metavar="DURATION", help="Such as 7d, for a weekly refresh.  [default: the lag]")
@DEVICE
def predict(
    config: "Config",
    model: str,
    start: datetime,
    end: datetime | None,
    out: str,
    vector_age: str | None,
    device: str | None,
) -> object:
    """Write what the model would have predicted for logged impressions."""
    from longhist.jobs.config.section import parse_duration
    from longhist.jobs.predict import predict
    from longhist.jobs.storage import absolute
    from longhist.jobs.warehouse import Warehouse

    try:
        age = parse_duration(vector_age) if vector_age else None
    except ValueError as error:
        raise UsageError(f"--vector-age: {error}") from None
    return predict(config, Warehouse(config), model, start, end, absolute(out), vector_age=age, device=device)


@command()
@click.argument("version")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def export(config: "Config", version: str, folder: Path) -> object:
    """Copy out what the ranker needs of a model version."""
    from longhist.jobs.export import export
    from longhist.jobs.warehouse import Warehouse

    return export(config, Warehouse(config), version, folder)

"""Commands that measure what a model adds."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from longhist.jobs.cli.command import DEVICE, command, utc_time
from longhist.jobs.errors import UsageError

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command(pins=True)
@click.option("--model", metavar="VERSION", required=True)
@click.option("--from", "start", type=utc_time, metavar="TIME", help="[default: the end of its training data]")
@click.option(
    "--to", "end", type=utc_time, metavar="TIME", help="Not included.  [default and latest: now minus the lag]"
)
@click.option("--ablations", is_flag=True, help="Also train and measure the paper's other architectures.")
@click.option("--out", metavar="FOLDER", help="A path or a URI.  [default: reports/VERSION in the warehouse]")
@DEVICE
def evaluate(config: "Config", model: str, out: str | None, **options: Any) -> object:
    """Measure what a model version adds to a CatBoost ranker, and write the report."""
    from longhist.jobs.evaluation.evaluate import evaluate
    from longhist.jobs.storage import absolute
    from longhist.jobs.warehouse import Warehouse

    return evaluate(config, Warehouse(config), model, out=out and absolute(out), **options)


@command(pins=True)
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
    from longhist.jobs.evaluation.predict import predict
    from longhist.jobs.storage import absolute
    from longhist.jobs.warehouse import Warehouse

    try:
        age = parse_duration(vector_age) if vector_age else None
    except ValueError as error:
        raise UsageError(f"--vector-age: {error}") from None
    return predict(config, Warehouse(config), model, start, end, absolute(out), vector_age=age, device=device)

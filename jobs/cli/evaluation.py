"""The command that measures what a model adds."""

from typing import TYPE_CHECKING, Any

import click

from longhist.jobs.cli.command import DEVICE, command, utc_time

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

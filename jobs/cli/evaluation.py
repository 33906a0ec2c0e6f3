"""Commands that make up logs, and measure what a model adds."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from longhist.jobs.cli.frame import DEVICE, command, utc_time

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command(needs_config=False)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--users", type=click.IntRange(1), default=1000)
@click.option("--days", type=click.IntRange(1), default=90)
@click.option("--mean-events", type=float, default=1200, help="An account's mean history; a device's is 46% of it.")
@click.option("--accounts", type=click.FloatRange(0, 1), default=0.6, help="The share of users who have an account.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--end", type=utc_time, metavar="TIME", help="When the logs end.  [default: now]")
@click.option("--format", "file_format", type=click.Choice(["csv", "csv.gz", "jsonl", "parquet"]), default="csv")
def simulate(folder: Path, **options: Any) -> object:
    """Make up logs in FOLDER/logs, and a longhist.toml that reads them unless FOLDER has one."""
    from longhist.jobs import simulation

    made = simulation.simulate(folder.absolute(), **options)
    config = made.folder / "longhist.toml"
    if not config.exists():
        config.write_text(made.config)
    elif made.config not in config.read_text():
        click.echo(f"{config} is left as it was. To read these logs it needs:\n\n{made.config}", err=True)
    return asdict(made) | {"config": config}


@command()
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
    from longhist.jobs.evaluation.job import evaluate
    from longhist.jobs.storage import absolute
    from longhist.jobs.warehouse import Warehouse

    return evaluate(config, Warehouse(config), model, out=out and absolute(out), **options)

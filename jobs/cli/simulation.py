"""The command that makes up logs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from longhist.jobs.cli.command import command, utc_time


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

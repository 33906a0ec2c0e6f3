"""Commands that take logs to timelines."""

from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import command

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command()
@click.option("--dry-run", is_flag=True, help="Show what a sample of each source becomes, and write nothing.")
def ingest(config: "Config", dry_run: bool) -> object:
    """Read new or changed log files into `events`."""
    from longhist.jobs.ingest.ingest import ingest
    from longhist.jobs.ingest.preview import preview
    from longhist.jobs.ingest.spark import Spark
    from longhist.jobs.warehouse import Warehouse

    with Spark(config) as spark:
        return (preview if dry_run else ingest)(spark, config, Warehouse(config))


@command(pins=True)
def merge(config: "Config") -> object:
    """Add new events to their users' `timelines`."""
    from longhist.jobs.ingest.merge import merge
    from longhist.jobs.ingest.spark import Spark
    from longhist.jobs.warehouse import Warehouse

    with Spark(config) as spark:
        return merge(spark, config, Warehouse(config))

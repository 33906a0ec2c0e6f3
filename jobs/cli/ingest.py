"""Commands that take logs to timelines."""

from typing import TYPE_CHECKING

from longhist.jobs.cli.command import command

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command(pins=True)
def ingest(config: "Config") -> object:
    """Read new or changed log files into `events`."""
    from longhist.jobs.ingest.ingest import ingest
    from longhist.jobs.ingest.spark import Spark
    from longhist.jobs.warehouse import Warehouse

    with Spark(config) as spark:
        return ingest(spark, config, Warehouse(config))


@command(pins=True)
def merge(config: "Config") -> object:
    """Add new events to their users' `timelines`."""
    from longhist.jobs.ingest.merge import merge
    from longhist.jobs.ingest.spark import Spark
    from longhist.jobs.warehouse import Warehouse

    with Spark(config) as spark:
        return merge(spark, config, Warehouse(config))

"""Commands for running it day to day."""

from datetime import date, datetime
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import CUTOFF, DEVICE, command

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command(pins=True)
@click.option("--from", "first", type=date.fromisoformat, metavar="DAY", required=True, help="The first UTC day.")
@click.option("--to", "last", type=date.fromisoformat, metavar="DAY", required=True, help="The last, included.")
@click.option("--retract", multiple=True, metavar="GLOB", help="Withdraw what these files delivered on those days.")
@click.option("--dry-run", is_flag=True, help="Count what would be added and dropped, and change nothing.")
@click.option("--no-refresh", is_flag=True, help="Stop at the timelines; the next refresh encodes whom it changed.")
@CUTOFF
@DEVICE
def backfill(
    config: "Config",
    first: date,
    last: date,
    retract: tuple[str, ...],
    dry_run: bool,
    no_refresh: bool,
    cutoff: datetime | None,
    device: str | None,
) -> object:
    """Read again the files that hold events of some days, and refresh whom that changes."""
    from longhist.jobs.ingest.corrections import Scope
    from longhist.jobs.ingest.logs.discovery import ledger_name
    from longhist.jobs.operations.backfill import backfill, rehearse
    from longhist.jobs.warehouse import Warehouse

    scope = Scope(first, last, [ledger_name(pattern, config) for pattern in retract])
    if dry_run:
        return rehearse(config, Warehouse(config), scope)
    return backfill(config, Warehouse(config), scope, refresh=not no_refresh, cutoff=cutoff, device=device)


@command(pins=True)
@click.argument("users", nargs=-1)
@click.option("--from-file", metavar="FILE", help="A path or URI with one user on each line.")
def forget(config: "Config", users: tuple[str, ...], from_file: str | None) -> object:
    """Erase all that users, such as puid:42, have done up to now."""
    from longhist.jobs.operations.forget import forget, read_users
    from longhist.jobs.warehouse import Warehouse

    return forget(config, Warehouse(config), [*users, *(read_users(from_file) if from_file else ())])


@command()
@click.argument("user")
@CUTOFF
def inspect(config: "Config", user: str, cutoff: datetime | None) -> object:
    """Show the timeline of a user, such as puid:42, and what is stored for them."""
    from longhist.jobs.operations.inspect import inspect
    from longhist.jobs.warehouse import Warehouse

    return inspect(config, Warehouse(config), user, cutoff)


@command()
@click.option("--prometheus", is_flag=True, help="Print metrics in Prometheus's text format.")
def status(config: "Config", prometheus: bool) -> object:
    """Show freshness and coverage, and fail if something is overdue or Redis disagrees with the warehouse."""
    from longhist.jobs.operations.metrics import Metrics
    from longhist.jobs.operations.status import status
    from longhist.jobs.warehouse import Warehouse

    report = status(config, Warehouse(config))
    return Metrics(config.name, report) if prometheus else report


@command()
@click.option("--users", type=click.IntRange(1), default=16, help="How many to check, for each served version.")
@DEVICE
def audit(config: "Config", users: int, device: str | None) -> object:
    """Encode a random sample with the plain model, and compare it with Redis."""
    from longhist.jobs.operations.audit import audit
    from longhist.jobs.warehouse import Warehouse

    return audit(config, Warehouse(config), users, device)


@command(pins=True)
@DEVICE
def recover(config: "Config", device: str | None) -> object:
    """Make Redis follow this warehouse, after it was restored from a backup or moved."""
    from longhist.jobs.operations.recover import recover
    from longhist.jobs.warehouse import Warehouse

    return recover(config, Warehouse(config), device)


@command()
def upkeep(config: "Config") -> object:
    """Compact the tables, drop what is erased or superseded, and vacuum."""
    from longhist.jobs.ingest.spark import Spark
    from longhist.jobs.operations.upkeep import upkeep
    from longhist.jobs.warehouse import Warehouse

    with Spark(config) as spark:
        return upkeep(spark, config, Warehouse(config))

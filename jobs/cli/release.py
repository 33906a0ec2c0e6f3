"""Commands that choose the served model versions."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import CUTOFF, DEVICE, command
from longhist.jobs.errors import UsageError

if TYPE_CHECKING:
    from longhist.jobs.config import Config

NO_PUBLISH = click.option("--no-publish", is_flag=True, help="Leave the vectors to `publish --shard`.")


@command(pins=True)
@click.argument("version")
@click.option("--force", is_flag=True, help="Even if it is untrained, or evaluates worse than the live version.")
@click.option("--beside", is_flag=True, help="Serve it, but leave the live version live.")
@click.option(
    "--retire-old", is_flag=True, help="Then retire all but it, the one before it, and those served --beside."
)
@NO_PUBLISH
@click.option("--dry-run", is_flag=True, help="Only check that it may be promoted.")
@CUTOFF
@DEVICE
def promote(
    config: "Config",
    version: str,
    force: bool,
    beside: bool,
    retire_old: bool,
    no_publish: bool,
    dry_run: bool,
    cutoff: datetime | None,
    device: str | None,
) -> object:
    """Export a model version, encode and publish everyone for it, then make it live."""
    from longhist.jobs.release.gate import check_promotion
    from longhist.jobs.release.switch import promote
    from longhist.jobs.warehouse import Warehouse

    if beside and retire_old:
        raise UsageError("Give --beside or --retire-old, not both.")
    warehouse = Warehouse(config)
    if dry_run:
        return check_promotion(config, warehouse, version, force=force, beside=beside, cutoff=cutoff)
    return promote(
        config,
        warehouse,
        version,
        force=force,
        beside=beside,
        retire_old=retire_old,
        no_publish=no_publish,
        cutoff=cutoff,
        device=device,
    )


@command(pins=True)
@click.option("--if-served", is_flag=True, help="Only switch, and only if that needs no encoding or publishing.")
@NO_PUBLISH
@click.option("--dry-run", is_flag=True, help="Only name the version, and check that Redis has room for it.")
@CUTOFF
@DEVICE
def rollback(
    config: "Config", if_served: bool, no_publish: bool, dry_run: bool, cutoff: datetime | None, device: str | None
) -> object:
    """Make the version that was live before this one live again, and refresh it."""
    from longhist.jobs.release.gate import check_rollback
    from longhist.jobs.release.switch import rollback
    from longhist.jobs.warehouse import Warehouse

    if dry_run:
        return check_rollback(config, Warehouse(config), cutoff)
    return rollback(config, Warehouse(config), if_served=if_served, no_publish=no_publish, cutoff=cutoff, device=device)


@command()
@click.argument("version")
def retire(config: "Config", version: str) -> object:
    """Stop serving a model version, and free its memory in Redis."""
    from longhist.jobs.release.switch import retire
    from longhist.jobs.warehouse import Warehouse

    return retire(config, Warehouse(config), version)


@command()
def models(config: "Config") -> object:
    """List the model versions."""
    from longhist.jobs.release.listing import models
    from longhist.jobs.warehouse import Warehouse

    return models(Warehouse(config))


@command()
@click.argument("version")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), required=False)
def export(config: "Config", version: str, folder: Path | None) -> object:
    """Copy what the ranker needs of a model version to FOLDER, or else to exports/VERSION in the warehouse."""
    from longhist.jobs.release.export import export, export_to_warehouse
    from longhist.jobs.warehouse import Warehouse

    if folder is None:
        return export_to_warehouse(config, Warehouse(config), version)
    return export(config, Warehouse(config), version, folder)

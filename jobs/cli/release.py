"""Commands that choose the served model versions."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import CUTOFF, DEVICE, command

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command()
@click.argument("version")
@click.option("--force", is_flag=True, help="Even if it is untrained, or evaluates worse than the live version.")
@click.option("--beside", is_flag=True, help="Serve it, but leave the live version live.")
@click.option("--dry-run", is_flag=True, help="Only check that it may be promoted.")
@CUTOFF
@DEVICE
def promote(
    config: "Config",
    version: str,
    force: bool,
    beside: bool,
    dry_run: bool,
    cutoff: datetime | None,
    device: str | None,
) -> object:
    """Encode and publish everyone for a model version, then make it live."""
    from longhist.jobs.release.rollout import Verdict, objections, promote
    from longhist.jobs.warehouse import Warehouse

    if dry_run:
        return Verdict(
            version, objections(config, Warehouse(config), version, force=force, beside=beside, cutoff=cutoff)
        )
    return promote(config, Warehouse(config), version, force=force, beside=beside, cutoff=cutoff, device=device)


@command()
@click.option("--dry-run", is_flag=True, help="Only name the version, and check that Redis has room for it.")
@CUTOFF
@DEVICE
def rollback(config: "Config", dry_run: bool, cutoff: datetime | None, device: str | None) -> object:
    """Refresh the version that was live before this one, and make it live."""
    from longhist.jobs.release.rollout import rollback, rollback_target
    from longhist.jobs.warehouse import Warehouse

    if dry_run:
        return rollback_target(config, Warehouse(config), cutoff)
    return rollback(config, Warehouse(config), cutoff=cutoff, device=device)


@command()
@click.argument("version")
def retire(config: "Config", version: str) -> object:
    """Stop serving a model version, and free its memory in Redis."""
    from longhist.jobs.release.rollout import retire
    from longhist.jobs.warehouse import Warehouse

    return retire(config, Warehouse(config), version)


@command()
def models(config: "Config") -> object:
    """List the model versions."""
    from longhist.jobs.release.rollout import models
    from longhist.jobs.warehouse import Warehouse

    return models(Warehouse(config))


@command()
@click.argument("version")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def export(config: "Config", version: str, folder: Path) -> object:
    """Copy out what the ranker needs of a model version."""
    from longhist.jobs.release.export import export
    from longhist.jobs.warehouse import Warehouse

    return export(config, Warehouse(config), version, folder)

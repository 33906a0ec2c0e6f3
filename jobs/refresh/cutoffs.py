"""What a refresh holds fixed from start to end: each model version's cutoff, and one version of the timelines."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.redis_connection import safe_now
from longhist.jobs.warehouse import Warehouse
from longhist.model.inputs.history import to_micros


@dataclass(frozen=True)
class Run:
    cutoffs: dict[str, int]
    timelines_version: int
    full: bool


def start_run(
    config: Config, warehouse: Warehouse, *, full: bool, cutoff: datetime | None = None, model: str | None = None
) -> Run:
    """The cutoff is taken first, so that of two runs the one with the later cutoff seldom has older timelines."""
    versions = [model] if model else served_versions(warehouse)
    check_cutoff(config, warehouse, cutoff, versions)
    now = safe_now(config, warehouse)
    cutoffs = {version: to_micros(cutoff or now - warehouse.models.manifest(version).lag) for version in versions}
    return Run(cutoffs, warehouse.timelines.table.snapshot().version, full)


def check_cutoff(config: Config, warehouse: Warehouse, cutoff: datetime | None, versions: Sequence[str]) -> None:
    lag = max((warehouse.models.manifest(version).lag for version in versions), default=config.model.lag)
    if cutoff and cutoff > (latest := datetime.now(UTC) - lag):
        raise UsageError(
            f"The cutoff {cutoff.isoformat()} is inside the lag. "
            f"The latest allowed is now minus the lag, {latest.isoformat(timespec='seconds')}."
        )


def served_versions(warehouse: Warehouse) -> list[str]:
    if served := warehouse.rollout.state().served:
        return served
    made = warehouse.models.versions()
    advice = f"`longhist promote {made[-1]}`" if made else "`longhist train`, then `longhist promote VERSION`"
    raise JobError(f"No model version has been promoted, so there is nothing to encode with. Run {advice}.")

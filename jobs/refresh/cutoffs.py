"""What a refresh holds fixed from start to end: each model version's cutoff, and one version of the timelines."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

import numpy as np

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.redis_connection import safe_now
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.parquet import DataFile, scan
from longhist.jobs.warehouse.vectors import HEADER_SCHEMA, VECTOR_CHUNK_ROWS, highest_rows
from longhist.model.inputs.history import from_micros, micros_of, to_micros


@dataclass(frozen=True)
class Run:
    cutoffs: dict[str, int]
    timelines_version: int
    full: bool
    started_at: int = 0


def start_run(
    config: Config, warehouse: Warehouse, *, full: bool, cutoff: datetime | None = None, model: str | None = None
) -> Run:
    """The cutoff is taken first, so that of two runs the one with the later cutoff seldom has older timelines."""
    versions = [model] if model else served_versions(warehouse)
    check_cutoff(config, warehouse, cutoff, versions)
    started_at, now = to_micros(datetime.now(UTC)), safe_now(config, warehouse)
    cutoffs = {version: to_micros(cutoff or now - warehouse.models.manifest(version).lag) for version in versions}
    return Run(cutoffs, warehouse.timelines.table.snapshot().version, full, started_at)


def check_cutoff(config: Config, warehouse: Warehouse, cutoff: datetime | None, versions: Sequence[str]) -> None:
    lag = max((warehouse.models.manifest(version).lag for version in versions), default=config.model.lag)
    if cutoff and cutoff > (latest := datetime.now(UTC) - lag):
        raise UsageError(
            f"The cutoff {cutoff.isoformat()} is inside the lag. "
            f"The latest allowed is now minus the lag, {latest.isoformat(timespec='seconds')}."
        )


def stored_vectors(warehouse: Warehouse, run: Run, version: str) -> list[DataFile]:
    """Committed or staged, but for the staged files that `publish` will refuse as inside the lag."""
    latest_cutoff = to_micros(datetime.now(UTC) - warehouse.models.manifest(version).lag)
    return warehouse.vectors.files(version, max(run.cutoffs[version], latest_cutoff))


def refuse_past_cutoff(warehouse: Warehouse, run: Run) -> None:
    """A vector never replaces one with a later cutoff, so such a run would do nothing. It judges by a sample."""
    for version, cutoff in run.cutoffs.items():
        files = stored_vectors(warehouse, run, version)
        for (rows,) in islice(scan((files, HEADER_SCHEMA), chunk_rows=VECTOR_CHUNK_ROWS), 1):
            stored = np.sort(micros_of(rows["cutoff"].take(highest_rows(rows)[0])))
            if len(stored) and cutoff < (median := stored[(len(stored) - 1) // 2]):
                raise UsageError(
                    f"Most vectors of {version} have a cutoff of {from_micros(median).isoformat()} or later, and an "
                    f"earlier one never replaces them: the cutoff {from_micros(cutoff).isoformat()} would do nothing. "
                    "For vectors as they were served at some time, use `longhist vectors --at`."
                )


def served_versions(warehouse: Warehouse) -> list[str]:
    if served := warehouse.rollout.state().served:
        return served
    made = warehouse.models.versions()
    advice = f"`longhist promote {made[-1]}`" if made else "`longhist train`, then `longhist promote VERSION`"
    raise JobError(f"No model version has been promoted, so there is nothing to encode with. Run {advice}.")

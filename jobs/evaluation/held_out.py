"""The impressions in a warehouse that some model versions have not seen."""

from datetime import UTC, datetime

from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.evaluation.sample import Sample, draw_sample
from longhist.jobs.warehouse import Warehouse
from longhist.model.manifest import Manifest


def held_out(
    config: Config,
    warehouse: Warehouse,
    manifests: list[Manifest],
    start: datetime | None = None,
    end: datetime | None = None,
) -> Sample:
    """By default from the end of their training data to now minus the lag, when the clicks are in."""
    if untrained := [manifest.model_version for manifest in manifests if not manifest.trained]:
        raise UsageError(f"{untrained[0]} is untrained, so there is nothing to measure. Run `longhist train`.")
    earliest = max(manifest.trained_until for manifest in manifests if manifest.trained_until)
    latest = datetime.now(UTC) - max(manifest.lag for manifest in manifests)
    if start and start < earliest:
        raise UsageError(f"The training data ends at {earliest.isoformat()}, so --from cannot be earlier.")
    if end and end <= (start or earliest):
        raise UsageError(f"--to must be later than {(start or earliest).isoformat()}.")
    scan = warehouse.timelines.pin().scan
    return draw_sample(scan, manifests[0], start or earliest, min(end or latest, latest), config.evaluate)

"""The impressions in a warehouse that some model versions have not seen, and those versions' predictions for them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.evaluation.ranker import Rankers
from longhist.jobs.evaluation.sample import Floats, draw_sample
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.prediction import Predictor
from longhist.model.manifest import Manifest


def held_out_period(
    manifests: Sequence[Manifest], start: datetime | None = None, end: datetime | None = None
) -> tuple[datetime, datetime]:
    """By default from the end of their training data to now minus the lag, when the clicks are in."""
    if untrained := [manifest.model_version for manifest in manifests if not manifest.trained]:
        raise UsageError(f"{untrained[0]} is untrained, so there is nothing to measure. Run `longhist train`.")
    earliest = max(manifest.trained_until for manifest in manifests if manifest.trained_until)
    latest = datetime.now(UTC) - max(manifest.lag for manifest in manifests)
    if start and start < earliest:
        raise UsageError(f"The training data ends at {earliest.isoformat()}, so --from cannot be earlier.")
    if end and end <= (start or earliest):
        raise UsageError(f"--to must be later than {(start or earliest).isoformat()}.")
    return start or earliest, min(end or latest, latest)


class HeldOut:
    def __init__(
        self,
        config: Config,
        warehouse: Warehouse,
        manifests: Sequence[Manifest],
        start: datetime | None = None,
        end: datetime | None = None,
        device: str | None = None,
    ) -> None:
        self._warehouse, self.device = warehouse, device or config.encode.device
        self._start, end = held_out_period(manifests, start, end)
        # The baseline counts every surface, even one that the model leaves out.
        counted = replace(manifests[0], surfaces=config.surfaces | manifests[0].surfaces)
        scan = functools.partial(warehouse.timelines.pin().scan, large="skip")
        self.sample = draw_sample(scan, counted, self._start, end, config.evaluate)
        self.rankers = Rankers(self.sample, config.evaluate.catboost)
        self._predictions: dict[str, Floats] = {}

    def is_unseen_by(self, manifest: Manifest) -> bool:
        return manifest.trained_until is not None and manifest.trained_until <= self._start

    def predictor(self, version: str) -> Predictor:
        return Predictor.load(self._warehouse.models.folder(version), device=self.device)

    def prediction(self, version: str) -> Floats:
        if version not in self._predictions:
            self._predictions[version] = self.sample.predictions(self.predictor(version).predict, version)
        return self._predictions[version]

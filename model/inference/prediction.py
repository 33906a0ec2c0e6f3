"""What the ranker would have been told about logged impressions, from only what was known at the time."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Self

import numpy as np
import torch

from longhist.model import weights
from longhist.model.fast.precision import find_device
from longhist.model.inference.encoding import Runner
from longhist.model.inputs.history import HOUR, Ints, Timelines
from longhist.model.inputs.tokenizer import Floats, tokenize
from longhist.model.inputs.views import Views
from longhist.model.manifest import Precision
from longhist.model.network import Model

IMPRESSIONS_AT_ONCE = 16_384


class Predictor:
    def __init__(self, model: Model, precisions: Sequence[Precision] | None = None) -> None:
        self.model, self.manifest = model, model.manifest
        self.offline = Runner(model, model.offline, precisions) if model.offline else None
        self.runtime = Runner(model, model.runtime, precisions) if model.runtime else None

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", plain: bool = False) -> Self:
        return cls(weights.load(Path(folder), find_device(device)), () if plain else None)

    @torch.inference_mode()
    def predict(self, timelines: Timelines, rows: Ints, vector_age: timedelta | None = None) -> Floats:
        """The chance of a click on the impressions at `rows`, had each been on top. The age is the lag by default."""
        known = timelines.tokens(self.manifest.surfaces) > 0
        timelines, rows, age = timelines.keep(known), np.cumsum(known)[rows] - 1, vector_age or self.manifest.lag
        predictions = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), IMPRESSIONS_AT_ONCE):
            some = rows[start : start + IMPRESSIONS_AT_ONCE]
            first = self._oldest_needed(timelines, some.min(), age)
            part = timelines.between(first, some.max() + 1)
            predictions[start : start + len(some)] = self._predict(part, some - first, age)
        return predictions

    def _oldest_needed(self, timelines: Timelines, row: int, age: timedelta) -> int:
        """No impression from `row` on depends on an event before this one."""
        first = timelines.offsets[timelines.owner[row]]
        instant = first + np.searchsorted(timelines.times[first:row], timelines.times[row])
        opening = timelines.times[max(first, instant - self.manifest.max_recent_events)]
        cutoff = min(opening, timelines.times[row] - age // timedelta(microseconds=1)) - 24 * HOUR
        before = np.searchsorted(timelines.times[first:row], cutoff) - self.manifest.max_tokens - 1
        return int(first + max(0, before))

    def _predict(self, timelines: Timelines, rows: Ints, age: timedelta) -> Floats:
        model, manifest, offline_VD, runtime_VD = self.model, self.manifest, None, None
        if self.offline:
            views = Views.of_vectors(timelines, manifest, rows, age)
            offline_VD = self.offline(timelines, views).half().float()  # as Redis holds them
            offline_VD[torch.as_tensor(views.empty)] = model.towers.stand_in
        if self.runtime:
            runtime_VD = self.runtime(timelines, Views.of_requests(timelines, manifest, rows))
        banners_VW = model.banners_on_top(tokenize(timelines.events.take(rows), manifest))
        return (model.towers.of_users(offline_VD, runtime_VD) * banners_VW).sum(1).sigmoid().cpu().numpy()

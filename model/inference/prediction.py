"""What the ranker would have been told about logged impressions, from only what was known at the time."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Self

import numpy as np
import torch

from longhist.model import weights
from longhist.model.fast.precision import find_device
from longhist.model.inference.encoding import Runner
from longhist.model.inputs.history import HOUR, Ints, Timelines
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Views
from longhist.model.manifest import Manifest, ModelError, Precision
from longhist.model.network import Model

IMPRESSIONS_AT_ONCE = 8192


class Predictor:
    def __init__(self, model: Model, precisions: Sequence[Precision] | None = None) -> None:
        require_click_model(model.manifest)
        self.model, self.manifest = model, model.manifest
        self.offline = Runner(model, model.offline, precisions) if model.offline else None
        self.runtime = Runner(model, model.runtime, precisions) if model.runtime else None

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", plain: bool = False) -> Self:
        return cls(weights.load(Path(folder), find_device(device)), () if plain else None)

    @torch.inference_mode()
    def predict(
        self,
        timelines: Timelines,
        rows: Ints,
        vector_age: timedelta | None = None,
        *,
        history_tokens: int | None = None,
    ) -> Floats:
        """The chance of a click on the impressions at `rows`, had each been on top. The age is the lag by default.

        With `history_tokens`, each vector is made of only so many of the newest tokens. With 0, nobody has one.
        """
        known = timelines.tokens(self.manifest.surfaces) > 0
        timelines, rows, age = timelines.keep(known), np.cumsum(known)[rows] - 1, vector_age or self.manifest.lag
        predictions = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), IMPRESSIONS_AT_ONCE):
            some = rows[start : start + IMPRESSIONS_AT_ONCE]
            first = self._oldest_needed(timelines, some.min(), age)
            part = timelines.between(first, some.max() + 1)
            predictions[start : start + len(some)] = self._predict(part, some - first, age, history_tokens)
        return predictions

    def _oldest_needed(self, timelines: Timelines, row: int, age: timedelta) -> int:
        """No impression from `row` on depends on an event before this one."""
        first = timelines.offsets[timelines.owner[row]]
        instant = first + np.searchsorted(timelines.times[first:row], timelines.times[row])
        opening = timelines.times[max(first, instant - self.manifest.max_recent_events)]
        cutoff = min(opening, timelines.times[row] - age // timedelta(microseconds=1)) - 24 * HOUR
        before = np.searchsorted(timelines.times[first:row], cutoff) - self.manifest.max_tokens - 1
        return int(first + max(0, before))

    def _predict(self, timelines: Timelines, rows: Ints, age: timedelta, history_tokens: int | None) -> Floats:
        model, manifest, vectors_VX = self.model, self.manifest, None
        if self.offline:
            most = manifest.max_tokens if history_tokens is None else min(history_tokens, manifest.max_tokens)
            views = Views.of_vectors(
                timelines, replace(manifest, size=replace(manifest.size, max_tokens=most)), rows, age
            )
            vectors_VX = self.offline.vectors(timelines, views).half().float()  # as Redis holds them
            vectors_VX[torch.as_tensor(views.empty)] = model.stand_in()
        every, chances = np.arange(len(rows)), np.empty(len(rows), np.float32)
        banners = model.banners(model.events(timelines.events.take(rows)), every)
        requests = self.runtime and self.runtime.batches(timelines, Views.of_requests(timelines, manifest, rows))
        for served, recent in requests or [(every, None)]:
            cached_VX = None if vectors_VX is None else vectors_VX[torch.as_tensor(served)]
            logits_V = model.logits(cached_VX, recent, banners.take(served), every[: len(served)])
            chances[served] = model.towers.calibrated(logits_V).sigmoid().cpu().numpy()
        return chances


def require_click_model(manifest: Manifest) -> None:
    if not manifest.predicts_clicks:
        raise ModelError(
            f"Model {manifest.model_version} was trained on logs with no unclicked impressions, so it gives no chance "
            "of a click. Use its vectors as features, or rank items with `longhist.model.Retriever`."
        )

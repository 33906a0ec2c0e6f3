"""What the ranker would have been told about logged impressions, from only what was known at the time."""

from datetime import timedelta
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from longhist.model import weights
from longhist.model.history import Ints, Timelines
from longhist.model.inference import run
from longhist.model.network import Encoder, Model
from longhist.model.precision import find_device, precisions_for, tune
from longhist.model.tokenizer import Floats, tokenize
from longhist.model.views import Views

IMPRESSIONS_AT_ONCE = 16_384


class Predictor:
    def __init__(self, model: Model) -> None:
        self.model, self.manifest = model, model.manifest

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", plain: bool = False) -> Self:
        model = weights.load(Path(folder), find_device(device))
        for encoder in filter(None, () if plain else (model.offline, model.runtime)):
            tune(encoder, precisions_for(model.manifest, encoder.device)[0])
        return cls(model)

    @torch.inference_mode()
    def predict(self, timelines: Timelines, rows: Ints, vector_age: timedelta | None = None) -> Floats:
        """The chance of a click on the impressions at `rows`, had each been on top. The age is the lag by default."""
        model, manifest = self.model, self.manifest
        known = timelines.tokens(manifest.surfaces) > 0
        timelines, rows = timelines.keep(known), np.cumsum(known)[rows] - 1
        predictions = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), IMPRESSIONS_AT_ONCE):
            some, offline_VD, runtime_VD = rows[start : start + IMPRESSIONS_AT_ONCE], None, None
            if model.offline is not None:
                views = Views.of_vectors(timelines, manifest, some, vector_age or manifest.lag)
                offline_VD = outputs(model, model.offline, timelines, views).half().float()  # as Redis holds them
                offline_VD[torch.as_tensor(views.empty)] = model.towers.stand_in
            if model.runtime is not None:
                runtime_VD = outputs(model, model.runtime, timelines, Views.of_requests(timelines, manifest, some))
            banners_VW = model.banners_on_top(tokenize(timelines.events.take(some), manifest))
            logits_V = (model.towers.of_users(offline_VD, runtime_VD) * banners_VW).sum(1)
            predictions[start : start + len(some)] = logits_V.sigmoid().cpu().numpy()
        return predictions


def outputs(model: Model, encoder: Encoder, timelines: Timelines, views: Views) -> Tensor:
    """A vector for each view; zeros for one with no tokens."""
    vectors_VD = torch.zeros(len(views.empty), model.manifest.width, device=encoder.device)
    for served, _, found_VD in run(model, encoder, timelines, views):
        vectors_VD[torch.as_tensor(served)] = found_VD.float()
    return vectors_VD

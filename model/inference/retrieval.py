"""Ranking items with a version that was trained by retrieval alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import torch

from longhist.model import weights
from longhist.model.counters.population import CLICKS, ORGANIC
from longhist.model.fast.precision import find_device
from longhist.model.inference.catalog import Catalog
from longhist.model.inference.runner import Runner
from longhist.model.inputs.history import Timelines
from longhist.model.inputs.requests import Event, event_table
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Views
from longhist.model.manifest import ModelError
from longhist.model.network import Model


class Retriever:
    """The inner product of `users` and `items` is the log of the chance of an engagement, plus a constant a user."""

    def __init__(self, model: Model, catalog: Catalog) -> None:
        if model.manifest.predicts_clicks:
            raise ModelError(f"Model {model.manifest.model_version} predicts clicks: rank with `Scorer`.")
        self._model, self._catalog, self.manifest = model, catalog, model.manifest
        self._offline = Runner(model, model.offline) if model.offline and model.offline.device.type != "meta" else None

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "cpu") -> Self:
        """From an export, or from a version's own folder, which also has the offline encoder that `scores` needs."""
        folder = Path(folder)
        parts = [file.stem for file in folder.glob("*.safetensors")]
        model = weights.load(folder, find_device(device), {*weights.FOR_SCORING, *parts})
        return cls(model, Catalog.read(folder, model.manifest))

    @torch.inference_mode()
    def users(self, vectors: Floats) -> Floats:
        """From cached vectors, one to a row."""
        towers = self._model.towers
        vectors_VX = torch.tensor(vectors, dtype=torch.float32, device=towers.stand_in.device)
        users = torch.cat(towers.for_retrieval(vectors_VX), 1) * towers.calibration[0]
        return np.column_stack([users.cpu().numpy(), np.ones(len(users), np.float32)])

    @torch.inference_mode()
    def items(self, items: Sequence[Event] | pa.Table) -> Floats:
        """Training draws its negatives by popularity, so the last number puts popularity back."""
        if not isinstance(items, pa.Table):
            surface = self.manifest.target_surface or next(iter(self.manifest.surfaces))
            items = self._catalog.fill(event_table(items, surface=[surface] * len(items), timestamp=[0] * len(items)))
        banners = self._model.banners(self._model.events(items), np.arange(len(items)))
        statistics = banners.statistics
        assert statistics is not None
        counts, factors = statistics.counts(statistics.item_rows), statistics.factors(statistics.item_rows)
        popularity = np.log(counts[:, CLICKS] + counts[:, ORGANIC] + 0.5)
        return np.column_stack([banners.vectors_BW.cpu().numpy(), factors, popularity])

    def scores(self, histories: Timelines, items: Sequence[Event] | pa.Table) -> Floats:
        """A row for each history, and a column for each item."""
        if self._offline is None:
            raise ModelError("An export has no offline encoder. Pass cached vectors to `users`.")
        histories = histories.newest(self.manifest.surfaces, self.manifest.max_tokens)
        vectors = self._offline.vectors(histories, Views.of_all(histories, self.manifest))
        vectors[histories.lengths == 0] = self._model.stand_in().cpu().numpy()
        return self.users(vectors) @ self.items(items).T

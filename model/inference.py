"""Histories in, vectors out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from longhist.model import weights
from longhist.model.history import Ints, Timelines
from longhist.model.network import Encoder, Model, plain_plan
from longhist.model.precision import find_device, precisions_for, tune
from longhist.model.tokenizer import Floats, tokenize
from longhist.model.version import ModelError
from longhist.model.views import Views

BATCH_TOKENS = {"cpu": 1024, "cuda": 65_536}


class BatchEncoder:
    """The offline encoder of one model version."""

    def __init__(self, model: Model, plain: bool) -> None:
        assert model.offline is not None
        self.manifest, self._model, self._encoder = model.manifest, model, model.offline
        self.precision = "fp32" if plain else precisions_for(model.manifest, self._encoder.device)[0]
        if not plain:
            tune(self._encoder, self.precision)

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", plain: bool = False) -> Self:
        """`plain` gives the fp32 model as written, which the tuned one is held to."""
        model = weights.load(Path(folder), find_device(device), weights.FOR_ENCODING)
        if model.offline is None:
            raise ModelError(f"Model {model.manifest.model_version} has no offline encoder, so it makes no vectors.")
        return cls(model, plain)

    def encode(self, histories: Timelines, on_tokens: Callable[[int], object] | None = None) -> Floats:
        """One vector for each history. None may be empty."""
        histories = histories.newest(self.manifest.surfaces, self.manifest.max_tokens)
        if not histories.lengths.all():
            raise ValueError("An empty history has no vector.")
        views = Views.of_all(histories, self.manifest)
        vectors = np.empty((len(histories), self.manifest.width), np.float32)
        for users, tokens, vectors_VD in run(self._model, self._encoder, histories, views):
            vectors[users] = vectors_VD.cpu().numpy()
            if on_tokens:
                on_tokens(tokens)
        return vectors


@torch.inference_mode()
def run(model: Model, encoder: Encoder, timelines: Timelines, views: Views) -> Iterator[tuple[Ints, int, Tensor]]:
    budget = (
        BATCH_TOKENS[encoder.device.type] * 1024 // model.manifest.width if encoder.planner is not plain_plan else 1
    )
    for served, tokens in views.batches(budget):
        rows, event = np.unique(tokens.event, return_inverse=True)
        events = model.embeddings(tokenize(timelines.events.take(rows), model.manifest))
        tokens = replace(tokens, event=event)
        yield served, len(event), encoder(model.embeddings.of_tokens(events, tokens), tokens)

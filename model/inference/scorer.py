"""The ranker's half of the model: a cached vector, recent events and a request in; click probabilities out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch

from longhist.model import weights
from longhist.model.fast.precision import MIN_WIDTH, find_device, precisions_for
from longhist.model.fast.returning import KeyValueCache
from longhist.model.inference.catalog import CATALOG_COLUMNS, Catalog
from longhist.model.inference.prediction import require_click_model
from longhist.model.inference.runner import Runner
from longhist.model.inputs.history import Ints, Timelines
from longhist.model.inputs.recent import request_timelines
from longhist.model.inputs.requests import Event, event_table
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Views
from longhist.model.manifest import Precision
from longhist.model.network.model import Banners, Model
from longhist.model.transfer import upload

ITEM_COLUMNS = {"item_id", "surface", *CATALOG_COLUMNS}
CACHE_BYTES = 256 << 20


class Found(Protocol):
    """What `VectorStore.get` returns."""

    @property
    def vector(self) -> Floats: ...
    @property
    def model_version(self) -> str: ...


@dataclass(frozen=True)
class Candidates:
    """Candidates' vectors, computed ahead. Index it as a numpy array, to pick some."""

    banners: Banners
    model_version: str

    @staticmethod
    def joined(parts: Sequence["Candidates"]) -> "Candidates":
        """Some parts of one model version, end to end."""
        (version,) = {part.model_version for part in parts}
        return Candidates(Banners.joined([part.banners for part in parts]), version)

    def __len__(self) -> int:
        return len(self.banners)

    def __getitem__(self, some: slice | Sequence[int] | np.ndarray) -> "Candidates":
        picked = some if isinstance(some, slice) else np.asarray(some, None if len(some) else np.int64)
        return Candidates(self.banners.take(self._rows[picked]), self.model_version)

    @cached_property
    def _rows(self) -> Ints:
        return np.arange(len(self))


Request = tuple[Found | None, Sequence[Event], Event, Sequence[Event] | Candidates]


class Scorer:
    """Threads may share one. On a CPU it keeps up to `cache_bytes` of users' keys and values."""

    def __init__(
        self,
        model: Model,
        catalog: Catalog,
        precisions: Sequence[Precision] | None = None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        require_click_model(model.manifest)
        self._model, self._manifest, self._catalog = model, model.manifest, catalog
        encoder, is_windowed = model.runtime, model.manifest.variant.architecture != "ceiling"
        if encoder and is_windowed and encoder.device.type == "cpu" and precisions != ():
            precision = (precisions or precisions_for(model.manifest, encoder.device))[0]
            is_wide = model.manifest.size.width >= MIN_WIDTH  # narrow layers are too cheap to be worth the memory
            encoder.run_layers = KeyValueCache(encoder, precision, cache_bytes if is_wide else 0)
        self._runtime = Runner(model, encoder, precisions) if encoder else None
        self._stand_in: Floats = model.stand_in().detach().cpu().numpy()
        self.model_version = model.manifest.model_version
        self.max_recent_events = model.manifest.max_recent_events

    @classmethod
    def load(
        cls, folder: str | Path, *, device: str = "cpu", plain: bool = False, cache_bytes: int = CACHE_BYTES
    ) -> Self:
        """`folder` is what `longhist export` wrote. `plain` gives the fp32 model as written."""
        model = weights.load(Path(folder), find_device(device), weights.FOR_SCORING)
        return cls(model, Catalog.read(Path(folder), model.manifest), () if plain else None, cache_bytes)

    def score(
        self,
        found: Found | None,
        recent_events: Sequence[Event],
        context: Event,
        candidates: Sequence[Event] | Candidates,
    ) -> Floats:
        """For each candidate, the chance of a click if it is shown on top."""
        return self.score_many([(found, recent_events, context, candidates)])[0]

    @torch.inference_mode()
    def score_many(self, requests: Sequence[Request]) -> list[Floats]:
        """Several requests in one pass. Each is the arguments of `score`."""
        if not requests:
            return []
        model, vectors_VX, passes = self._model, None, None
        if self._manifest.variant.has_offline:
            vectors_VX = np.array([self._offline(found) for found, *_ in requests], np.float32)
        if self._runtime:
            timelines = self._timelines(requests)
            views = Views.of_requests(timelines, self._manifest, timelines.offsets[1:] - 1)
            passes = self._runtime.batches(timelines, views)
        banners, scores = [self._banners(context, given) for _, _, context, given in requests], dict[int, Floats]()
        for served, recent in passes or [(np.arange(len(requests)), None)]:
            counts = [len(banners[request]) for request in served]
            cached_VX = None if vectors_VX is None else upload(vectors_VX[served], model.towers.stand_in.device)
            together = Banners.joined([banners[request] for request in served])
            logits_B = model.logits(cached_VX, recent, together, np.repeat(np.arange(len(served)), counts))
            chances = model.towers.calibrated(logits_B).sigmoid().cpu().numpy()
            each = (chances[start:stop] for start, stop in pairwise(accumulate(counts, initial=0)))
            scores |= zip(served.tolist(), each, strict=True)
        return [scores[request] for request in range(len(requests))]

    @torch.inference_mode()
    def embed(self, candidates: Sequence[Event], surface: str | None = None) -> Candidates:
        """They depend on no user, so embed each ad once for each model version, and pass them to `score`."""
        count = len(candidates)
        if count and candidates[0] and not any(ITEM_COLUMNS.intersection(candidate) for candidate in candidates):
            raise ValueError(f"Candidates are mappings with the event columns, such as item_id, not {candidates[0]!r}.")
        rows = event_table(candidates, surface=[self._ads_surface(surface)] * count, timestamp=[0] * count)
        events = self._model.events(self._catalog.fill(rows))
        return Candidates(self._model.banners(events, np.arange(count)), self.model_version)

    def _banners(self, context: Event, given: Sequence[Event] | Candidates) -> Banners:
        candidates = given if isinstance(given, Candidates) else self.embed(given, context.get("surface"))
        self._require_own(candidates.model_version, "These candidates were embedded by")
        return candidates.banners

    def _offline(self, found: Found | None) -> Floats:
        if found is None:
            return self._stand_in
        self._require_own(found.model_version, "This vector belongs to")
        if found.vector.shape != self._stand_in.shape or not np.isfinite(found.vector).all():
            raise ValueError(f"A vector of model {self.model_version} is {len(self._stand_in)} finite numbers.")
        return found.vector

    def _timelines(self, requests: Sequence[Request]) -> Timelines:
        """Each request's earlier events, and then its context as one more."""
        asked = [(recent, context, self._ads_surface(context.get("surface"))) for _, recent, context, _ in requests]
        return request_timelines(asked, self._manifest.surfaces, self._catalog.fill)

    def _ads_surface(self, surface: str | None) -> str:
        surface = surface or self._manifest.target_surface
        if surface is None or self._manifest.surfaces.get(surface) != "ads":
            raise ValueError(
                f"Model {self.model_version} scores ads on {self._manifest.target_surface}, not {surface}."
            )
        return surface

    def _require_own(self, version: str, subject: str) -> None:
        if version != self.model_version:
            raise ValueError(f"{subject} model {version}, but this scorer is model {self.model_version}.")

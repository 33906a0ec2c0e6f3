"""What the ranker would have been told about logged impressions, from only what was known at the time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import chain, repeat, starmap
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from longhist.model import weights
from longhist.model.counters.features import Features
from longhist.model.counters.population import Statistics
from longhist.model.fast.precision import find_device
from longhist.model.inference.runner import Job, Runner, VectorsJob
from longhist.model.inputs.history import HOUR, Ints, Timelines
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Tokens, Views
from longhist.model.manifest import Manifest, ModelError, Precision
from longhist.model.network.model import Events, Model, Tokenized
from longhist.model.transfer import Download, upload
from longhist.model.workers import in_parallel, workers_for

IMPRESSIONS_AT_ONCE = 8192

Scored = tuple[Ints, Tensor | None, Features | None]
"""Some impressions of a job, with the runtime encoder's outputs and the head's features for them."""


@dataclass(frozen=True)
class Impressions:
    timelines: Timelines
    rows: Ints


@dataclass
class _Histories(VectorsJob):
    """The offline encoder's views of some impressions, with all else that the host can prepare for them."""

    asked: Impressions
    requests: Views
    banners: Tokenized


@dataclass
class _Requests(Job):
    """The runtime encoder's views of the same impressions, once the counters of their vectors are written."""

    histories: _Histories
    offline_VO: Tensor | None

    @classmethod
    def after(cls, histories: _Histories, outputs_VO: Tensor | None) -> Self:
        if outputs_VO is not None:  # as Redis holds them
            is_empty_V1 = upload(histories.views.empty[:, None], outputs_VO.device)
            outputs_VO = torch.where(is_empty_V1, histories.model.towers.stand_in, outputs_VO.half().float())
        return cls(histories.timelines, histories.requests, histories, outputs_VO)

    def count(self, served: Ints, statistics: Statistics | None, tokens: Tokens | None) -> Features | None:
        counters = self.histories.counters[served].astype(np.float16).astype(np.float32)
        recent, banners = (statistics, tokens) if tokens else None, self.histories.banners.statistics
        own_banners = banners and banners.take(served)
        return self.histories.model.head_features(counters, recent, own_banners, np.arange(len(served)))


class Predictor:
    def __init__(self, model: Model, precisions: Sequence[Precision] | None = None) -> None:
        require_click_model(model.manifest)
        self.model, self.manifest = model, model.manifest
        self.offline = Runner(model, model.offline, precisions) if model.offline else None
        self.runtime = Runner(model, model.runtime, precisions) if model.runtime else None
        self.workers = workers_for(model.towers.stand_in.device)

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", plain: bool = False) -> Self:
        return cls(weights.load(Path(folder), find_device(device)), () if plain else None)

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
        parts = list(self.predict_each([Impressions(timelines, rows)], vector_age, history_tokens=history_tokens))
        return np.concatenate([np.empty(0, np.float32), *(chances.result() for _, chances in parts)])

    @torch.inference_mode()
    def predict_each(
        self, chunks: Iterable[Impressions], vector_age: timedelta | None = None, *, history_tokens: int | None = None
    ) -> Iterator[tuple[Impressions, Download]]:
        """The same for a stream of chunks, with no pause between them. They come back in order, in smaller parts."""
        age = vector_age or self.manifest.lag
        parts = chain.from_iterable(in_parallel(partial(self._parts, age), chunks, min(self.workers, 1)))
        histories = in_parallel(partial(self._histories, age, history_tokens), parts, self.workers)
        encoded = self.offline.outputs(histories) if self.offline else zip(histories, repeat(None))
        for job, passes in self._runtime_passes(starmap(_Requests.after, encoded)):
            yield job.histories.asked, Download(self._chances(job, passes))

    def _parts(self, age: timedelta, chunk: Impressions) -> list[tuple[Impressions, Impressions]]:
        """Runs of the impressions: as they were asked for, and among only the events that they may depend on."""
        known = chunk.timelines.tokens(self.manifest.surfaces) > 0
        timelines, rows, parts = chunk.timelines.keep(known), np.cumsum(known)[chunk.rows] - 1, []
        for start in range(0, len(rows), IMPRESSIONS_AT_ONCE):
            some = slice(start, start + IMPRESSIONS_AT_ONCE)
            first = self._oldest_needed(timelines, rows[some].min(), age)
            needed = Impressions(timelines.between(first, rows[some].max() + 1), rows[some] - first)
            parts.append((replace(chunk, rows=chunk.rows[some]), needed))
        return parts

    def _oldest_needed(self, timelines: Timelines, row: int, age: timedelta) -> int:
        """No impression from `row` on depends on an event before this one."""
        first = timelines.offsets[timelines.owner[row]]
        instant = first + np.searchsorted(timelines.times[first:row], timelines.times[row])
        opening = timelines.times[max(first, instant - self.manifest.max_recent_events)]
        cutoff = min(opening, timelines.times[row] - age // timedelta(microseconds=1)) - 24 * HOUR
        before = np.searchsorted(timelines.times[first:row], cutoff) - self.manifest.max_tokens - 1
        return int(first + max(0, before))

    def _histories(self, age: timedelta, most_tokens: int | None, part: tuple[Impressions, Impressions]) -> _Histories:
        asked, timelines, rows, manifest = part[0], part[1].timelines, part[1].rows, self.manifest
        most = manifest.max_tokens if most_tokens is None else min(most_tokens, manifest.max_tokens)
        views = Views.of_vectors(timelines, replace(manifest, size=replace(manifest.size, max_tokens=most)), rows, age)
        banners = self.model.tokenized(timelines.events.take(rows))
        return _Histories(timelines, views, self.model, asked, Views.of_requests(timelines, manifest, rows), banners)

    def _runtime_passes(self, jobs: Iterable[_Requests]) -> Iterator[tuple[_Requests, Iterable[Scored]]]:
        def alone(job: _Requests) -> tuple[_Requests, list[Scored]]:
            every = np.arange(len(job.histories.asked.rows))
            return job, [(every, None, job.count(every, None, None))]

        if self.runtime is None:
            return in_parallel(alone, jobs, self.workers)
        return (
            (job, ((each.served, recent.outputs_VO, each.features) for each, recent in passes))
            for job, passes in self.runtime.passes(jobs)
        )

    def _chances(self, job: _Requests, passes: Iterable[Scored]) -> Tensor:
        model, every = self.model, np.arange(len(job.histories.asked.rows))
        banners = model.banners(Events(model.embeddings(job.histories.banners.fields), None), every)
        chances_V = banners.vectors_BW.new_empty(len(every))
        for served, runtime_VO, features in passes:
            served_V = upload(served, chances_V.device)
            cached_VO = None if job.offline_VO is None else job.offline_VO[served_V]
            logits_V = model.logits_of(cached_VO, runtime_VO, banners.take(served), every[: len(served)], features)
            chances_V.index_copy_(0, served_V, model.towers.calibrated(logits_V).sigmoid())
        return chances_V


def require_click_model(manifest: Manifest) -> None:
    if not manifest.predicts_clicks:
        raise ModelError(
            f"Model {manifest.model_version} was trained on logs with no unclicked impressions, so it gives no chance "
            "of a click. Use its vectors as features, or rank items with `longhist.model.Retriever`."
        )

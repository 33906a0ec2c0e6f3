"""The losses of fine-tuning. One pass of each encoder over a user serves all their impressions."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from longhist.model.counters.features import Features
from longhist.model.counters.population import Statistics, folds_of
from longhist.model.inputs.history import HOUR, Ints, Timelines
from longhist.model.inputs.keys import identities
from longhist.model.inputs.tokenizer import Fields, Floats, surface_numbers
from longhist.model.inputs.views import Tokens, Views, with_no_click_pending
from longhist.model.network.model import Events, Model
from longhist.model.training.batches import Batch, Objective, item_hashes, labels_of
from longhist.model.transfer import upload

REFRESH_PERIODS = np.array([24, 7 * 24]) * HOUR
"""Those who click are refreshed daily and the rest weekly, so under a lag of two days a vector is two to nine old."""
NEGATIVES = 256
DRAWS = 4096


@dataclass(frozen=True)
class Choices:
    """Each example is a choice among options, by softmax. A click is the second of two, and the first has logit 0."""

    logits_VN: Tensor
    chosen_V: Tensor

    def loss(self) -> Tensor:
        return F.cross_entropy(self.logits_VN, self.chosen_V)


@dataclass(frozen=True)
class CachedVectors:
    """The host's part of the vector that Redis would have held at each of some rows."""

    tokens: Tokens
    counters: Floats
    rows: Ints
    """Those that have a vector. The others get the stand-in."""
    outputs: Ints
    """For each of those, its place among the encoder's."""


@dataclass(frozen=True)
class ClickExamples:
    fields: Fields
    rows: Ints
    """The impressions, in the order of the runtime encoder's outputs, as are `cached` and `features`."""
    recent: Tokens | None
    cached: CachedVectors | None
    features: Features | None
    in_order: Ints
    """Back to the order in which they were asked for, which is that of `clicked`."""
    clicked: Ints


@dataclass(frozen=True)
class RetrievalExamples:
    fields: Fields
    cached: CachedVectors
    positives: Ints
    positive_factors: Floats
    negatives: Ints
    negative_factors: Floats
    """In each fold. They must leave out the same users as the positive's, or they would give it away."""
    folds: Ints


class Finetuning(Objective):
    name: str

    def __init__(self, model: Model, vector_dropout: float = 0, new_items: float = 0) -> None:
        super().__init__()
        self.model, self.manifest, self.vector_dropout = model, model.manifest, vector_dropout
        self.new_items = new_items

    def choices(self, examples: Any) -> Choices:
        raise NotImplementedError

    def forward(self, examples: object) -> dict[str, Tensor]:
        return {self.name: self.choices(examples).loss()}

    def folds(self, timelines: Timelines) -> Ints:
        """For each event. A population that was loaded has only the fold of all users."""
        return folds_of(timelines.users)[timelines.owner] * (len(self.model.population.counts) > 1)

    def cached(
        self, timelines: Timelines, rows: Ints, statistics: Statistics | None, rng: np.random.Generator
    ) -> CachedVectors:
        model, period = self.model, rng.choice(REFRESH_PERIODS, len(timelines))
        assert model.offline is not None
        served, tokens = Views.of_refreshes(timelines, self.manifest, rows, period, rng.integers(period)).tokens()
        kept = np.flatnonzero(rng.random(len(served)) >= self.vector_dropout * self.training)
        counters = model.no_counters(len(rows))
        if len(served):
            counters[served[kept]] = model.counters(statistics, tokens)[kept]
            tokens = model.offline.planned(tokens)
        return CachedVectors(tokens, counters, served[kept], kept)

    def offline_outputs(self, cached: CachedVectors, events: Events) -> Tensor:
        model, outputs_VO = self.model, self.model.towers.stand_in.expand(len(cached.counters), -1)
        assert model.offline is not None
        if not len(cached.tokens.outputs):
            return outputs_VO
        tensor = partial(upload, device=outputs_VO.device)
        encoded_VO = F.embedding(tensor(cached.outputs), model.encode(model.offline, events, cached.tokens).outputs_VO)
        return outputs_VO.index_copy(0, tensor(cached.rows), encoded_VO.float())


class ClickFinetuning(Finetuning):
    """The paper's section 3.3."""

    name = "click"

    def prepare(self, batch: Batch, rng: np.random.Generator) -> ClickExamples | None:
        manifest, timelines = self.manifest, batch.timelines
        targets = [
            number
            for number, (name, kind) in enumerate(manifest.surfaces.items())
            if name == manifest.target_surface or (manifest.variant.finetune_all_surfaces and kind == "ads")
        ]
        rows = np.flatnonzero(batch.fresh & np.isin(surface_numbers(timelines.events, manifest), targets))
        if manifest.variant.architecture == "ceiling":  # or each pending click would cost a pass over the whole history
            timelines, rows = with_no_click_pending(timelines, manifest, rows)
        return self.examples(timelines, rows, labels_of(batch.timelines), rng) if len(rows) else None

    def examples(self, timelines: Timelines, rows: Ints, labels: Floats, rng: np.random.Generator) -> ClickExamples:
        model, every = self.model, np.arange(len(rows))
        events = model.tokenized(timelines.events, self.folds(timelines))
        statistics, served, recent = events.statistics, every, None
        if statistics and self.new_items:
            is_new = _new_to_each_user(identities(statistics.keys), timelines, self.new_items, rng)
            statistics = statistics.as_if_new(is_new)
        if model.runtime is not None:
            served, tokens = Views.of_requests(timelines, self.manifest, rows).tokens()
            recent = model.runtime.planned(tokens)
        cached = self.cached(timelines, rows[served], statistics, rng) if model.offline else None
        counters = cached.counters if cached else model.no_counters(len(rows))
        banners = statistics and statistics.take(rows[served])
        features = model.head_features(counters, (statistics, recent) if recent else None, banners, every)
        clicked = labels[rows].astype(np.int64)
        return ClickExamples(events.fields, rows[served], recent, cached, features, np.argsort(served), clicked)

    def choices(self, examples: ClickExamples) -> Choices:
        """With each banner in the position that it really had, so that the user tower need not explain position."""
        model, runtime_VO = self.model, None
        events = Events(model.embeddings(examples.fields), None)
        if model.runtime and examples.recent:
            runtime_VO = model.encode(model.runtime, events, examples.recent).outputs_VO
        offline_VO = self.offline_outputs(examples.cached, events) if examples.cached else None
        banners = model.banners(events, examples.rows, on_top=False)
        logits_V = model.logits_of(offline_VO, runtime_VO, banners, np.arange(len(banners)), examples.features)
        tensor = partial(upload, device=logits_V.device)
        return Choices(F.pad(logits_V[tensor(examples.in_order), None], (1, 0)), tensor(examples.clicked))


class RetrievalFinetuning(Finetuning):
    """For logs with no unclicked impressions: a vector tells each later engagement from other users' engagements."""

    name = "retrieval"

    def prepare(self, batch: Batch, rng: np.random.Generator) -> RetrievalExamples | None:
        model, timelines, drawn = self.model, batch.timelines, batch.draw_negatives(NEGATIVES, rng)
        table, count = pa.concat_tables([timelines.events, drawn]), len(timelines.events)
        item, wanted = item_hashes(table), batch.fresh & timelines.engagements(self.manifest.surfaces)
        if self.manifest.target_surface:
            wanted &= np.asarray(pc.equal(timelines.events["surface"], self.manifest.target_surface))
        if not len(rows := np.flatnonzero(wanted & (item[:count] >= 0))):
            return None
        folds, negatives = self.folds(timelines), count + np.arange(NEGATIVES) % len(drawn)
        events = model.tokenized(table, np.pad(folds, (0, len(drawn))))
        statistics = events.statistics
        assert statistics is not None
        return RetrievalExamples(
            fields=events.fields,
            cached=self.cached(timelines, rows, statistics, rng),
            positives=rows,
            positive_factors=statistics.factors(statistics.item_rows[rows]),
            negatives=negatives,
            negative_factors=model.population.factors[:, statistics.item_rows[negatives]],
            folds=folds[rows],
        )

    def choices(self, examples: RetrievalExamples) -> Choices:
        model, events = self.model, Events(self.model.embeddings(examples.fields), None)
        outputs_VO = self.offline_outputs(examples.cached, events)
        tensor, every = partial(upload, device=outputs_VO.device), np.arange(len(outputs_VO))
        users_VW, factors_VF = model.towers.for_retrieval(torch.cat([outputs_VO, tensor(examples.cached.counters)], 1))

        positive_V = (users_VW * model.banners(events, examples.positives).vectors_BW).sum(1)
        positive_V = positive_V + (factors_VF * tensor(examples.positive_factors)).sum(1)
        in_each_fold = factors_VF @ tensor(examples.negative_factors).mT
        negative_VN = users_VW @ model.banners(events, examples.negatives).vectors_BW.T
        negative_VN = negative_VN + in_each_fold[tensor(examples.folds), tensor(every)]
        logits_VN = torch.cat([positive_V[:, None], negative_VN], 1).float()
        return Choices(logits_VN, logits_VN.new_zeros(len(every), dtype=torch.long))


def _new_to_each_user(items: Ints, timelines: Timelines, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """For each event. Most users meet few new items, as under a young version, and some many, as under an old one."""
    shares, salts = 3 * share * rng.random(len(timelines)) ** 2, rng.integers(DRAWS, size=len(timelines))
    return np.asarray(rng.random(DRAWS)[(items + salts[timelines.owner]) % DRAWS] < shares[timelines.owner])


def finetuning_of(model: Model, vector_dropout: float = 0, new_items: float = 0) -> Finetuning:
    return (ClickFinetuning if model.manifest.predicts_clicks else RetrievalFinetuning)(
        model, vector_dropout, new_items
    )

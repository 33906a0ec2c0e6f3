"""The losses of fine-tuning. One pass of each encoder over a user serves all their impressions."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.counters.population import folds_of
from longhist.model.inputs.history import HOUR, Ints, Timelines
from longhist.model.inputs.keys import identities
from longhist.model.inputs.tokenizer import surface_numbers
from longhist.model.inputs.views import Views, with_no_click_pending
from longhist.model.network.model import Events, Model
from longhist.model.training.batches import Batch, item_hashes, labels_of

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


class Finetuning(nn.Module):
    name: str

    def __init__(self, model: Model, vector_dropout: float = 0, new_items: float = 0) -> None:
        super().__init__()
        self.model, self.manifest, self.vector_dropout = model, model.manifest, vector_dropout
        self.new_items = new_items

    def choices(self, batch: Batch, rng: np.random.Generator) -> Choices | None:
        raise NotImplementedError

    def forward(self, batch: Batch, rng: np.random.Generator) -> dict[str, Tensor]:
        choices = self.choices(batch, rng)
        return {self.name: choices.loss()} if choices else {}

    def folds(self, timelines: Timelines) -> Ints:
        """For each event. A population that was loaded has only the fold of all users."""
        return folds_of(timelines.users)[timelines.owner] * (len(self.model.population.counts) > 1)

    def vectors(self, timelines: Timelines, rows: Ints, events: Events, rng: np.random.Generator) -> Tensor:
        """The vector that Redis would have held at each of the rows."""
        model, period = self.model, rng.choice(REFRESH_PERIODS, len(timelines))
        assert model.offline is not None
        served, tokens = Views.of_refreshes(timelines, self.manifest, rows, period, rng.integers(period)).tokens()
        vectors_VX = model.stand_in().expand(len(rows), -1)
        if not len(served):
            return vectors_VX
        kept = np.flatnonzero(rng.random(len(served)) >= self.vector_dropout * self.training)
        tensor = partial(torch.as_tensor, device=vectors_VX.device)
        encoded_VX = F.embedding(tensor(kept), model.vectors(model.encode(model.offline, events, tokens)))
        return vectors_VX.index_copy(0, tensor(served[kept]), encoded_VX.float())


class ClickFinetuning(Finetuning):
    """The paper's section 3.3."""

    name = "click"

    def choices(self, batch: Batch, rng: np.random.Generator) -> Choices | None:
        manifest, timelines = self.manifest, batch.timelines
        targets = [
            number
            for number, (name, kind) in enumerate(manifest.surfaces.items())
            if name == manifest.target_surface or (manifest.variant.finetune_all_surfaces and kind == "ads")
        ]
        rows = np.flatnonzero(batch.fresh & np.isin(surface_numbers(timelines.events, manifest), targets))
        if manifest.variant.architecture == "ceiling":  # or each pending click would cost a pass over the whole history
            timelines, rows = with_no_click_pending(timelines, manifest, rows)
        if not len(rows):
            return None
        logits_V = self.logits(timelines, rows, rng)
        clicked_V = torch.as_tensor(labels_of(batch.timelines)[rows], device=logits_V.device).long()
        return Choices(F.pad(logits_V[:, None], (1, 0)), clicked_V)

    def logits(self, timelines: Timelines, rows: Ints, rng: np.random.Generator) -> Tensor:
        """With each banner in the position that it really had, so that the user tower need not explain position."""
        model, served, recent = self.model, np.arange(len(rows)), None
        events = model.events(timelines.events, self.folds(timelines))
        if events.statistics and self.new_items:
            is_new = _new_to_each_user(identities(events.statistics.keys), timelines, self.new_items, rng)
            events = replace(events, statistics=events.statistics.as_if_new(is_new))
        if model.runtime is not None:
            served, tokens = Views.of_requests(timelines, self.manifest, rows).tokens()
            recent = model.encode(model.runtime, events, tokens)
        vectors_VX = self.vectors(timelines, rows[served], events, rng) if model.offline else None
        banners = model.banners(events, rows[served], on_top=False)
        return model.logits(vectors_VX, recent, banners, np.arange(len(rows)))[np.argsort(served)]


class RetrievalFinetuning(Finetuning):
    """For logs with no unclicked impressions: a vector tells each later engagement from other users' engagements."""

    name = "retrieval"

    def choices(self, batch: Batch, rng: np.random.Generator) -> Choices | None:
        model, timelines, drawn = self.model, batch.timelines, batch.draw_negatives(NEGATIVES, rng)
        table, count = pa.concat_tables([timelines.events, drawn]), len(timelines.events)
        item, wanted = item_hashes(table), batch.fresh & timelines.engagements(self.manifest.surfaces)
        if self.manifest.target_surface:
            wanted &= np.asarray(pc.equal(timelines.events["surface"], self.manifest.target_surface))
        if not len(rows := np.flatnonzero(wanted & (item[:count] >= 0))):
            return None
        folds, negatives = self.folds(timelines), count + np.arange(NEGATIVES) % len(drawn)
        events = model.events(table, np.pad(folds, (0, len(drawn))))
        users_VW, factors_VF = model.towers.for_retrieval(self.vectors(timelines, rows, events, rng))
        assert events.statistics is not None
        item_rows, tensor = events.statistics.item_rows, partial(torch.as_tensor, device=users_VW.device)

        positive_V = (users_VW * model.banners(events, rows).vectors_BW).sum(1)
        positive_V = positive_V + (factors_VF * tensor(events.statistics.factors(item_rows[rows]))).sum(1)
        # A negative's factors must leave out the same users as the positive's, or they would give it away.
        in_each_fold = factors_VF @ tensor(model.population.factors[:, item_rows[negatives]]).mT
        negative_VN = users_VW @ model.banners(events, negatives).vectors_BW.T
        negative_VN = negative_VN + in_each_fold[folds[rows], np.arange(len(rows))]
        logits_VN = torch.cat([positive_V[:, None], negative_VN], 1).float()
        return Choices(logits_VN, logits_VN.new_zeros(len(rows), dtype=torch.long))


def _new_to_each_user(items: Ints, timelines: Timelines, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """For each event. Most users meet few new items, as under a young version, and some many, as under an old one."""
    shares, salts = 3 * share * rng.random(len(timelines)) ** 2, rng.integers(DRAWS, size=len(timelines))
    return np.asarray(rng.random(DRAWS)[(items + salts[timelines.owner]) % DRAWS] < shares[timelines.owner])


def finetuning_of(model: Model, vector_dropout: float = 0, new_items: float = 0) -> Finetuning:
    return (ClickFinetuning if model.manifest.predicts_clicks else RetrievalFinetuning)(
        model, vector_dropout, new_items
    )

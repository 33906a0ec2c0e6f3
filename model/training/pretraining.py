"""The losses of the paper's section 3.2. One pass over a user serves all their events."""

from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.inputs.history import Ints, Timelines
from longhist.model.inputs.tokenizer import Fields, Floats, tokenize
from longhist.model.inputs.views import Tokens, Views, request_cutoffs, with_no_click_pending
from longhist.model.manifest import Manifest
from longhist.model.network.embeddings import Embedded
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import Batch, Objective, item_hashes, labels_of
from longhist.model.transfer import upload

FREQUENCY_ROWS = 1 << 16
MAX_QUERIES = 4096
EXTRA_NEGATIVES = 768
"""Engagements drawn from outside the batch as further negatives: one long history may fill a batch by itself."""
SURFACE_WEIGHT = 0.2
"""The weight of a surface's own projections, beside the shared ones."""


@dataclass(frozen=True)
class Clicks:
    """Impressions on one surface: the state before each, its event, and its label."""

    states: Ints
    events: Ints
    labels: Floats


@dataclass(frozen=True)
class Retrievals:
    """States on one surface, which must each pick their target among the same distinct items."""

    states: Ints
    state_owner: Ints
    target: Ints
    events: Ints
    """One for each item, as are the rest."""
    hashes: Ints
    sole_owner: Ints
    """The only user who engaged with it, or -1."""

    @classmethod
    def of(cls, states: Ints, events: Ints, identity: Ints, owner: Ints) -> Self:
        """The first `events` are the states' targets, and the rest are other users'."""
        hashes, first, target = np.unique(identity[events], return_index=True, return_inverse=True)
        owner, count = owner[events], len(states)
        sole_owner = owner[first]
        sole_owner[target[owner != sole_owner[target]]] = -1
        return cls(states, owner[:count], target[:count], events[first], hashes, sole_owner)


@dataclass(frozen=True)
class Examples:
    fields: Fields
    tokens: Tokens
    by_surface: list[tuple[Clicks | None, Retrievals | None]]


class Frequencies(nn.Module):
    """After Yi et al. (2019): a target's chance to be in a batch is 1 over the mean gap between its batches."""

    last_seen: Tensor
    gap: Tensor
    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("last_seen", torch.zeros(FREQUENCY_ROWS))
        self.register_buffer("gap", torch.zeros(FREQUENCY_ROWS))
        self.register_buffer("steps", torch.zeros(()))

    def log_q(self, hashes: Tensor) -> Tensor:
        rows = hashes % FREQUENCY_ROWS
        self.steps += 1
        since, gap = self.steps - self.last_seen[rows], self.gap[rows]
        self.gap[rows] = torch.where(gap > 0, gap.lerp(since, 0.1), since)
        self.last_seen[rows] = self.steps
        return -self.gap[rows].log()


class SurfaceHeads(nn.Module):
    """One surface's: the click head of equation 2, and the projections of equation 3."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size = manifest.size
        self.click = nn.Linear(size.output_width + size.input_width, 1)
        self.user, self.target = (
            nn.Linear(size.output_width, size.tower_width),
            nn.Linear(size.input_width, size.tower_width),
        )
        self.frequencies = Frequencies()

    def click_loss(self, states_VO: Tensor, events: Embedded, asked: Clicks) -> Tensor:
        tensor = partial(upload, device=states_VO.device)
        logits_V1 = self.click(torch.cat([states_VO[tensor(asked.states)], events.banner_EI[tensor(asked.events)]], 1))
        return F.binary_cross_entropy_with_logits(logits_V1.float(), tensor(asked.labels[:, None]))

    def retrieval_loss(self, shared: Backbone, states_VO: Tensor, events: Embedded, asked: Retrievals) -> Tensor:
        """An item of the same user alone is no negative: it would teach that a lasting interest predicts nothing."""
        tensor = partial(upload, device=states_VO.device)
        states_VO, items_XI = states_VO[tensor(asked.states)], events.item_EI[tensor(asked.events)]
        positive_V = tensor(asked.target)
        own_VX = (tensor(asked.state_owner[:, None]) == tensor(asked.sole_owner)).scatter_(
            1, positive_V[:, None], False
        )

        users_VW = shared.user(states_VO) + SURFACE_WEIGHT * self.user(states_VO)
        targets_XW = shared.target(items_XI) + SURFACE_WEIGHT * self.target(items_XI)
        logits_VX = (users_VW @ targets_XW.T).float() - self.frequencies.log_q(tensor(asked.hashes))
        return F.cross_entropy(logits_VX.masked_fill(own_VX, -torch.inf), positive_V)


class Pretraining(Objective):
    def __init__(self, backbone: Backbone, manifest: Manifest) -> None:
        super().__init__()
        self.backbone, self.manifest = backbone, manifest
        self.heads = nn.ModuleList(SurfaceHeads(manifest) for _ in manifest.surfaces)

    def views(self, timelines: Timelines, rows: Ints) -> tuple[Ints, Tokens]:
        """Some of the rows, and a pass that outputs what is known just before each, with an ad's context."""
        timelines, rows = with_no_click_pending(timelines, self.manifest, rows)
        request = np.where(timelines.tokens(self.manifest.surfaces)[rows] > 1, rows, -1)
        cutoff, _ = request_cutoffs(timelines, self.manifest, rows)
        served, tokens = Views(timelines, self.manifest, timelines.owner[rows], cutoff, request=request).tokens()
        return rows[served], tokens

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Examples | None:
        timelines, drawn = batch.timelines, batch.draw_negatives(EXTRA_NEGATIVES, rng)
        rows, tokens = self.views(timelines, np.flatnonzero(batch.fresh))
        if not len(rows):  # a user's first organic event has nothing before it
            return None
        table, owner = pa.concat_tables([timelines.events, drawn]), np.r_[timelines.owner, np.full(len(drawn), -1)]
        fields, identity = tokenize(table, self.manifest, with_keys=False), item_hashes(table)
        is_target = np.r_[timelines.engagements(self.manifest.surfaces), np.ones(len(drawn), bool)] & (identity >= 0)
        labels = labels_of(timelines)

        def on_surface(number: int, kind: str) -> tuple[Clicks | None, Retrievals | None]:
            here = np.flatnonzero(fields.surface[rows] == number)
            clicks = Clicks(here, rows[here], labels[rows[here]]) if kind == "ads" and len(here) else None
            # Each position is asked for its user's next engagement on its surface, which may be the event itself.
            targets = np.flatnonzero(is_target & (fields.surface == number))
            following = np.r_[targets, -1][np.searchsorted(targets, rows[here])]
            asked = np.flatnonzero((following >= 0) & (owner[following] == owner[rows[here]]))[:MAX_QUERIES]
            items = np.r_[following[asked], targets[owner[targets] < 0]]
            return clicks, Retrievals.of(here[asked], items, identity, owner) if len(asked) else None

        by_surface = list(starmap(on_surface, enumerate(self.manifest.surfaces.values())))
        return Examples(fields, self.backbone.encoder.planned(tokens), by_surface)

    def forward(self, examples: Examples) -> dict[str, Tensor]:
        backbone, tokens, losses = self.backbone, examples.tokens, {}
        events = backbone.embeddings(examples.fields)
        states_VO = backbone.encoder(backbone.embeddings.of_tokens(events, tokens), tokens)
        backbone.update_means(states_VO, events.item_EI)
        for name, heads, (clicks, retrievals) in zip(
            self.manifest.surfaces, self.heads, examples.by_surface, strict=True
        ):
            assert isinstance(heads, SurfaceHeads)
            if clicks:
                losses[f"click/{name}"] = heads.click_loss(states_VO, events, clicks)
            if retrievals:
                losses[f"retrieval/{name}"] = heads.retrieval_loss(backbone, states_VO, events, retrievals)
        return losses

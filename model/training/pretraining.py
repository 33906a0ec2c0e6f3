"""The losses of the paper's section 3.2. One pass over a user serves all their events."""

from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.inputs.history import Ints, Timelines
from longhist.model.inputs.tokenizer import tokenize
from longhist.model.inputs.views import Views, request_cutoffs, with_no_click_pending
from longhist.model.manifest import Manifest
from longhist.model.network.embeddings import Embedded
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import Batch, item_hashes, labels_of

FREQUENCY_ROWS = 1 << 16
MAX_QUERIES = 4096
EXTRA_NEGATIVES = 768
"""Engagements drawn from outside the batch as further negatives: one long history may fill a batch by itself."""
SURFACE_WEIGHT = 0.2
"""The weight of a surface's own projections, beside the shared ones."""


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

    def retrieval(self, shared: Backbone, states_VO: Tensor, items_EI: Tensor, identity: Ints, owner: Ints) -> Tensor:
        """The first items are the states' targets, and the rest are other users'. Each distinct one counts once.

        What only the same user engaged with is no negative: it would teach that a lasting interest predicts nothing.
        """
        tensor, count = partial(torch.as_tensor, device=states_VO.device), len(states_VO)
        hashes, first, target = np.unique(identity, return_index=True, return_inverse=True)
        sole_owner = owner[first]
        sole_owner[target[owner != sole_owner[target]]] = -1
        positive_V, items_XI = tensor(target[:count]), items_EI[tensor(first)]
        own_VX = (tensor(owner[:count, None]) == tensor(sole_owner)).scatter_(1, positive_V[:, None], False)

        users_VW = shared.user(states_VO) + SURFACE_WEIGHT * self.user(states_VO)
        targets_XW = shared.target(items_XI) + SURFACE_WEIGHT * self.target(items_XI)
        logits_VX = (users_VW @ targets_XW.T).float() - self.frequencies.log_q(tensor(hashes))
        return F.cross_entropy(logits_VX.masked_fill(own_VX, -torch.inf), positive_V)


class Pretraining(nn.Module):
    def __init__(self, backbone: Backbone, manifest: Manifest) -> None:
        super().__init__()
        self.backbone, self.manifest = backbone, manifest
        self.heads = nn.ModuleList(SurfaceHeads(manifest) for _ in manifest.surfaces)

    def states(self, timelines: Timelines, rows: Ints, events: Embedded) -> tuple[Ints, Tensor]:
        """What is known just before each of some of the rows, with an ad's context."""
        backbone, (timelines, rows) = self.backbone, with_no_click_pending(timelines, self.manifest, rows)
        request = np.where(timelines.tokens(self.manifest.surfaces)[rows] > 1, rows, -1)
        cutoff, _ = request_cutoffs(timelines, self.manifest, rows)
        served, tokens = Views(timelines, self.manifest, timelines.owner[rows], cutoff, request=request).tokens()
        if not len(served):  # a user's first organic event has nothing before it
            return served, backbone.mean_state.expand(0, -1)
        return rows[served], backbone.encoder(backbone.embeddings.of_tokens(events, tokens), tokens)

    def forward(self, batch: Batch, rng: np.random.Generator) -> dict[str, Tensor]:
        timelines, backbone, drawn = batch.timelines, self.backbone, batch.draw_negatives(EXTRA_NEGATIVES, rng)
        table, owner = pa.concat_tables([timelines.events, drawn]), np.r_[timelines.owner, np.full(len(drawn), -1)]
        fields, identity = tokenize(table, self.manifest, with_keys=False), item_hashes(table)
        events = backbone.embeddings(fields)
        rows, states_VO = self.states(timelines, np.flatnonzero(batch.fresh), events)
        if not len(rows):
            return {}
        tensor, clicked = partial(torch.as_tensor, device=states_VO.device), labels_of(timelines)[rows]
        backbone.update_means(states_VO, events.item_EI)
        is_target, losses = (
            np.r_[timelines.engagements(self.manifest.surfaces), np.ones(len(drawn), bool)] & (identity >= 0),
            {},
        )
        for number, (name, kind) in enumerate(self.manifest.surfaces.items()):
            heads, here = self.heads[number], fields.surface[rows] == number
            assert isinstance(heads, SurfaceHeads)
            if kind == "ads" and here.any():
                logits_V1 = heads.click(torch.cat([states_VO[tensor(here)], events.banner_EI[tensor(rows[here])]], 1))
                labels_V1 = tensor(clicked[here, None])
                losses[f"click/{name}"] = F.binary_cross_entropy_with_logits(logits_V1.float(), labels_V1)

            # Each position is asked for its user's next engagement on its surface, which may be the event itself.
            targets = np.flatnonzero(is_target & (fields.surface == number))
            following = np.r_[targets, -1][np.searchsorted(targets, rows)]
            asked = np.flatnonzero(here & (following >= 0) & (owner[following] == owner[rows]))[:MAX_QUERIES]
            if len(asked):
                items = np.r_[following[asked], targets[owner[targets] < 0]]
                found = states_VO[tensor(asked)], events.item_EI[tensor(items)], identity[items], owner[items]
                losses[f"retrieval/{name}"] = heads.retrieval(backbone, *found)
        return losses

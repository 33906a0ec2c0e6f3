"""The losses of the paper's sections 3.2 and 3.3. In both, one pass over a user serves all their impressions."""

from functools import partial

import numpy as np
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.history import Ints, Timelines
from longhist.model.network import Embedded, Embeddings, Encoder, Model
from longhist.model.tokenizer import stable_hash, tokenize
from longhist.model.training.batches import Batch, labels_of
from longhist.model.training.tables import Uses
from longhist.model.version import Manifest
from longhist.model.views import Views, request_cutoffs

Losses = dict[str, Tensor]

FREQUENCY_ROWS = 1 << 16
MAX_CANDIDATES = 4096
OWN = 0.2
"""The weight of a surface's own projections, beside the shared ones."""
INTEREST = 0.2
"""The share of a retrieval logit that a click's logit starts with."""


class Backbone(nn.Module):
    """What pre-training leaves for fine-tuning."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.embeddings = Embeddings(manifest)
        self.encoder = Encoder(manifest.size, manifest.size.offline_layers)
        self.uses = Uses(self.embeddings)
        # What all surfaces' retrieval has in common: there are many more queries to learn it from than clicks.
        self.user = nn.Linear(manifest.size.width, manifest.size.tower_width, bias=False)
        self.target = nn.Linear(manifest.size.input_width, manifest.size.tower_width, bias=False)

    def start(self, model: Model) -> None:
        """The offline encoder gets every layer, the runtime encoder the first few, and the towers the projections."""
        model.embeddings.load_state_dict(self.embeddings.state_dict())
        layers = self.encoder.state_dict()
        for encoder in filter(None, (model.offline, model.runtime)):
            encoder.load_state_dict({name: layers[name] for name in encoder.state_dict()})
        towers, interest_WD = model.towers, INTEREST * self.user.weight.detach()
        parts = [interest_WD / towers.gate.detach()] * bool(model.offline) + [interest_WD] * bool(model.runtime)
        towers.user.direct.load_state_dict({"weight": torch.cat(parts, 1)})
        towers.banner.direct.load_state_dict(self.target.state_dict())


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


class Heads(nn.Module):
    """One surface's: the click head of equation 2, and the projections of equation 3."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size = manifest.size
        self.click = nn.Linear(size.width + size.input_width, 1)
        self.user, self.target = nn.Linear(size.width, size.tower_width), nn.Linear(size.input_width, size.tower_width)
        self.frequencies = Frequencies()

    def retrieval(self, shared: Backbone, hidden_VD: Tensor, items_VI: Tensor, identity: Ints) -> Tensor:
        """The batch's other targets are the negatives. Each counts once, so that none is its own negative."""
        hashes, first, positive = (
            torch.as_tensor(part, device=hidden_VD.device)
            for part in np.unique(identity, return_index=True, return_inverse=True)
        )
        users_VW = shared.user(hidden_VD) + OWN * self.user(hidden_VD)
        targets_XW = shared.target(items_VI[first]) + OWN * self.target(items_VI[first])
        logits_VX = (users_VW @ targets_XW.T).float()
        return F.cross_entropy(logits_VX - self.frequencies.log_q(hashes), positive)


class Pretraining(nn.Module):
    def __init__(self, backbone: Backbone, manifest: Manifest) -> None:
        super().__init__()
        self.backbone, self.manifest = backbone, manifest
        self.heads = nn.ModuleList(Heads(manifest) for _ in manifest.surfaces)

    def states(self, timelines: Timelines, rows: Ints, events: Embedded) -> tuple[Ints, Tensor]:
        """What is known just before each event, with an ad's context. A user's first organic event has nothing."""
        is_ad = timelines.tokens(self.manifest.surfaces)[rows] > 1
        cutoff, _ = request_cutoffs(timelines, self.manifest, rows)
        views = Views(
            timelines, self.manifest, timelines.owner[rows], cutoff, request=np.where(is_ad, rows, -1), exact=False
        )
        served, hidden_VD = _run(self.backbone.embeddings, self.backbone.encoder, events, views)
        return rows[served], hidden_VD

    def forward(self, batch: Batch, rng: np.random.Generator) -> Losses:
        timelines, fields = batch.timelines, tokenize(batch.timelines.events, self.manifest)
        events = self.backbone.embeddings(fields)
        self.backbone.uses.count(fields)
        rows, hidden_VD = self.states(timelines, np.flatnonzero(batch.fresh), events)
        tensor, clicked, losses = partial(torch.as_tensor, device=hidden_VD.device), labels_of(timelines)[rows], {}
        identity = stable_hash(pc.coalesce(timelines.events["item_id"], timelines.events["text"]).combine_chunks())[
            rows
        ]
        for number, (name, kind) in enumerate(self.manifest.surfaces.items()):
            heads, here = self.heads[number], fields.surface[rows] == number
            assert isinstance(heads, Heads)
            if kind == "ads" and here.any():
                logits_V = heads.click(torch.cat([hidden_VD[tensor(here)], events.banner_EI[tensor(rows[here])]], 1))
                losses[f"click/{name}"] = F.binary_cross_entropy_with_logits(
                    logits_V[:, 0].float(), tensor(clicked[here])
                )
            engaged = np.flatnonzero(here & (identity >= 0) & ((clicked > 0) | (kind != "ads")))[:MAX_CANDIDATES]
            if len(engaged) > 1:
                found = hidden_VD[tensor(engaged)], events.item_EI[tensor(rows[engaged])], identity[engaged]
                losses[f"retrieval/{name}"] = heads.retrieval(self.backbone, *found)
        return losses


class Finetuning(nn.Module):
    def __init__(self, model: Model, vector_dropout: float = 0) -> None:
        super().__init__()
        self.model, self.manifest, self.vector_dropout = model, model.manifest, vector_dropout

    def logits(self, timelines: Timelines, rows: Ints, events: Embedded, as_new: NDArray[np.bool_]) -> Tensor:
        """With each banner in the position that it really had, so that the user tower need not explain position."""
        model, manifest, offline_VD, runtime_VD = self.model, self.manifest, None, None
        if model.offline is not None:
            views = Views.of_vectors(timelines, manifest, rows, manifest.lag, exact=False)
            served, vectors_VD = _run(model.embeddings, model.offline, events, views)
            kept = ~as_new[served]
            stand_in_VD = model.towers.stand_in.expand(len(rows), -1)
            offline_VD = _placed(stand_in_VD, served[kept], vectors_VD[torch.as_tensor(kept)])
        if model.runtime is not None:
            views = Views.of_requests(timelines, manifest, rows, exact=manifest.variant.architecture != "ceiling")
            served, vectors_VD = _run(model.embeddings, model.runtime, events, views)
            runtime_VD = _placed(torch.zeros_like(vectors_VD), served, vectors_VD)
        banners_VW = model.towers.banner(events.banner_EI[torch.as_tensor(rows, device=events.banner_EI.device)])
        logits_V: Tensor = (model.towers.of_users(offline_VD, runtime_VD).float() * banners_VW).sum(1)
        return logits_V

    def forward(self, batch: Batch, rng: np.random.Generator) -> Losses:
        manifest, fields = self.manifest, tokenize(batch.timelines.events, self.manifest)
        targets = [
            number
            for number, (name, kind) in enumerate(manifest.surfaces.items())
            if name == manifest.target_surface or (manifest.variant.finetune_all_surfaces and kind == "ads")
        ]
        if not len(rows := np.flatnonzero(batch.fresh & np.isin(fields.surface, targets))):
            return {}
        as_new = rng.random(len(rows)) < self.vector_dropout
        logits_V = self.logits(batch.timelines, rows, self.model.embeddings(fields), as_new)
        clicked_V = torch.as_tensor(labels_of(batch.timelines)[rows], device=logits_V.device)
        return {"click": F.binary_cross_entropy_with_logits(logits_V, clicked_V)}


def _run(embeddings: Embeddings, encoder: Encoder, events: Embedded, views: Views) -> tuple[Ints, Tensor]:
    served, tokens = views.tokens()
    if not len(served):
        return served, encoder.norm.weight.new_zeros(0, len(encoder.norm.weight))
    return served, encoder(embeddings.of_tokens(events, tokens), tokens)


def _placed(others_VD: Tensor, served: Ints, vectors_VD: Tensor) -> Tensor:
    return others_VD.index_copy(0, torch.as_tensor(served, device=others_VD.device), vectors_VD.to(others_VD.dtype))

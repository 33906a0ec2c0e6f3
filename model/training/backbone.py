"""What pre-training learns, and how fine-tuning starts from it."""

import math

import torch
from torch import Tensor, nn

from longhist.model.manifest import Manifest
from longhist.model.network import Embeddings, Encoder, Model
from longhist.model.training.tables import Uses

LIKENESS = 0.25
"""A logit starts as this much of the likeness of two items' embeddings."""
INTEREST = 0.2
"""The share of a retrieval logit that a click's logit starts with."""


class Backbone(nn.Module):
    """One encoder of full depth, and the projections that all surfaces' retrieval has in common."""

    mean_state: Tensor
    mean_item: Tensor

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size = manifest.size
        self.embeddings = Embeddings(manifest)
        self.encoder = Encoder(size, size.offline_layers)
        self.uses = Uses(self.embeddings)
        self.user = nn.Linear(size.width, size.tower_width, bias=False)
        self.target = nn.Linear(size.input_width, size.tower_width, bias=False)
        self.register_buffer("mean_state", torch.zeros(size.width))
        self.register_buffer("mean_item", torch.zeros(size.input_width))

        # Retrieval starts out favouring items like the latest one and like the taste, so from the first step words
        # that occur together attract. With random projections, most of a small log goes on lining them up.
        with torch.no_grad():
            widen_DI, target_WI = self.encoder.widen.weight.zero_(), nn.init.orthogonal_(self.target.weight)
            state_DI = nn.init.orthogonal_(widen_DI[: -size.input_width])
            stretch = math.sqrt(len(state_DI) / size.input_width)
            self.user.weight.copy_(LIKENESS * torch.cat([target_WI @ state_DI.T / stretch, target_WI], 1))
            state_DI *= stretch

    def note(self, states_VD: Tensor, items_VI: Tensor) -> None:
        for mean, rows in ((self.mean_state, states_VD), (self.mean_item, items_VI)):
            mean.lerp_(rows.detach().float().mean(0), 0.03)

    @torch.no_grad()
    def start(self, model: Model) -> None:
        """The offline encoder gets every layer, the runtime encoder the first few, and the towers the projections."""
        model.embeddings.load_state_dict(self.embeddings.state_dict())
        layers = self.encoder.state_dict()
        for encoder in filter(None, (model.offline, model.runtime)):
            encoder.load_state_dict({name: layers[name] for name in encoder.state_dict()})

        towers, target_WI, interest_WD = model.towers, self.target.weight, INTEREST * self.user.weight
        taste_WD = nn.functional.pad(LIKENESS * target_WI, (len(self.mean_state) - len(self.mean_item), 0))
        if model.offline:  # days later, the last session in a cached vector says little, but its taste still holds
            parts = [(taste_WD / towers.gate, towers.gate * self.mean_state)]
            parts += [(interest_WD, self.mean_state)] if model.runtime else []
        else:
            parts = [(taste_WD + interest_WD, self.mean_state)]
        towers.user.start_as(*(torch.cat(pieces, -1) for pieces in zip(*parts, strict=True)))
        towers.banner.start_as(target_WI, self.mean_item)
        towers.stand_in.copy_(self.mean_state)

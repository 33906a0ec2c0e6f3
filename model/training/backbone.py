"""What pre-training learns, and how fine-tuning starts from it."""

import math

import torch
from torch import Tensor, nn

from longhist.model.manifest import Manifest
from longhist.model.network import Model
from longhist.model.network.embeddings import Embeddings
from longhist.model.network.encoder import Encoder

SIMILARITY_SCALE = 0.25
"""A logit starts as this much of the inner product of two items' embeddings."""
RETRIEVAL_SHARE = 0.2
"""The share of a retrieval logit that a click's logit starts with."""


class Backbone(nn.Module):
    """One encoder of full depth, and the projections that all surfaces' retrieval has in common."""

    mean_state: Tensor
    mean_item: Tensor

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size = manifest.size
        self.embeddings = Embeddings(manifest)
        self.encoder = Encoder(manifest, size.offline_layers)
        self.user = nn.Linear(size.output_width, size.tower_width, bias=False)
        self.target = nn.Linear(size.input_width, size.tower_width, bias=False)
        self.register_buffer("mean_state", torch.zeros(size.output_width))
        self.register_buffer("mean_item", torch.zeros(size.input_width))

        # Retrieval starts out favouring items like the latest one and like the first interest, so from the first step
        # words that occur together attract. With random projections, most of a small log goes on lining them up.
        with torch.no_grad():
            widen_DI, target_WI = self.encoder.widen.weight.zero_(), nn.init.orthogonal_(self.target.weight)
            state_SI = nn.init.orthogonal_(widen_DI[: size.state_width])
            stretch = math.sqrt(size.width / size.input_width)
            self.user.weight.copy_(self._towards_first_interest())
            self.user.weight[:, : size.state_width] = SIMILARITY_SCALE * target_WI @ state_SI.T / stretch
            state_SI *= stretch

    def update_means(self, states_VO: Tensor, items_VI: Tensor) -> None:
        for mean, rows in ((self.mean_state, states_VO), (self.mean_item, items_VI)):
            mean.lerp_(rows.detach().float().mean(0), 0.03)

    @torch.no_grad()
    def start(self, model: Model) -> None:
        """The offline encoder gets every layer, the runtime encoder the first few, and the towers the projections."""
        model.embeddings.load_state_dict(self.embeddings.state_dict())
        layers = self.encoder.state_dict()
        for encoder in filter(None, (model.offline, model.runtime)):
            encoder.load_state_dict({name: layers[name] for name in encoder.state_dict()})

        towers, lasting_WO, latest_WO = model.towers, self._towards_first_interest(), RETRIEVAL_SHARE * self.user.weight
        gate = 1 if towers.gate is None else towers.gate
        if model.offline:  # days later, the last session in a cached vector says little, but its interests still hold
            parts = [(lasting_WO / gate, gate * self.mean_state)]
            parts += [(latest_WO, self.mean_state)] if model.runtime else []
        else:
            parts = [(lasting_WO + latest_WO, self.mean_state)]
        towers.user.start_as(*(torch.cat(pieces, -1) for pieces in zip(*parts, strict=True)))
        towers.banner.start_as(self.target.weight, self.mean_item)
        towers.stand_in.copy_(self.mean_state)

    def _towards_first_interest(self) -> Tensor:
        """The projection under which a target scores by its inner product with an output's first interest, if any."""
        projection_WO, start = torch.zeros_like(self.user.weight), self.encoder.state_width
        if self.encoder.interests:
            projection_WO[:, start : start + len(self.mean_item)] = SIMILARITY_SCALE * self.target.weight
        return projection_WO

"""The model of *Long-History User Transformers for Real-Time Ad Ranking*, section 3, in plain fp32.

Fast paths are applied from outside: `attention.py` swaps the plan of a pass, and `precision.py` the linear layers.
Tensor names end in their shape: E events, T tokens, Q queries, K keys, V views, I input width, D width, H heads,
C channels of a head, W tower width.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.inputs.history import Ints
from longhist.model.inputs.tokenizer import MAX_POSITION, Fields
from longhist.model.inputs.views import CLICKED, CONTEXT, NO_GAP, ORGANIC, UNCLICKED, Tokens, Views
from longhist.model.manifest import Manifest, Size

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

TASTE_PRIOR = 20
"""A taste is drawn towards zero, as if by this many more engagements, so that a few of them say little."""


@dataclass(frozen=True)
class Plan:
    """For each layer, the tokens to carry on with and how they attend; then where each view's output is."""

    layers: list[tuple[Tensor | slice, Attend]]
    outputs: Tensor


@dataclass(frozen=True)
class Embedded:
    surface_E: Tensor
    context_EI: Tensor
    item_EI: Tensor
    banner_EI: Tensor
    """The item, in its position."""


@dataclass(frozen=True)
class Inputs:
    tokens_TI: Tensor
    items_TI: Tensor
    """The item of each token's event."""


class Embeddings(nn.Module):
    """Section 3.1. An organic event is one token. An ad is two: its context, and then its banner plus the action."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()

        def table(rows: int, std: float) -> nn.Parameter:
            return nn.Parameter(torch.empty(rows, manifest.size.input_width).normal_(std=std))

        self.ids = table(manifest.size.id_rows, 0.002)
        self.terms = table(manifest.size.feature_rows + manifest.size.word_rows, 0.3)
        self.text = table(manifest.text_width, 0.2)
        self.hours, self.positions, self.gaps = table(24, 0.02), table(MAX_POSITION, 0.02), table(NO_GAP + 1, 0.01)
        self.surfaces, self.roles = table(len(manifest.surfaces), 0.1), table(CLICKED + 1, 0.15)
        self.gains = nn.Parameter(torch.ones(CLICKED + 1, manifest.size.input_width))
        self.gains.detach()[UNCLICKED] = -0.3
        self.terms.detach()[: manifest.size.feature_rows] *= 0.3

    def forward(self, fields: Fields) -> Embedded:
        tensor = partial(torch.as_tensor, device=self.ids.device)
        rows, offsets, weights = map(tensor, (fields.term_rows, fields.term_offsets, fields.term_weights))
        bags_2EI = F.embedding_bag(rows, self.terms, offsets, mode="sum", per_sample_weights=weights)
        context_EI, item_EI = bags_2EI.unflatten(0, (2, len(fields.surface)))
        ids_E2 = tensor(fields.id_rows)
        item_EI = item_EI + (F.embedding(ids_E2.clamp(min=0), self.ids) * (ids_E2 >= 0)[..., None]).sum(1)
        item_EI = item_EI + tensor(fields.text_embedding) @ self.text
        context_EI = context_EI + F.embedding(tensor(fields.hour), self.hours)
        banner_EI = item_EI + F.embedding(tensor(fields.position), self.positions)
        return Embedded(tensor(fields.surface), context_EI, item_EI, banner_EI)

    def of_tokens(self, events: Embedded, tokens: Tokens) -> Inputs:
        event_T, role_T, gap_T = (
            torch.as_tensor(values, device=self.ids.device) for values in (tokens.event, tokens.role, tokens.gap)
        )
        context_TI = F.embedding(event_T, events.context_EI) + F.embedding(gap_T, self.gaps)
        # A mere sum would leave the layers to find out which items the clicks were on.
        banner_TI = F.embedding(event_T, events.banner_EI) * F.embedding(role_T, self.gains)
        kind_TI = F.embedding(events.surface_E[event_T], self.surfaces) + F.embedding(role_T, self.roles)
        tokens_TI = kind_TI + context_TI * (role_T <= ORGANIC)[:, None] + banner_TI * (role_T != CONTEXT)[:, None]
        return Inputs(tokens_TI, F.embedding(event_T, events.item_EI))


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(size.width, 1e-6), nn.RMSNorm(size.width, 1e-6)
        self.sharpness = nn.Parameter(torch.full((size.heads, 1), -1.5))
        self.query: nn.Module = nn.Linear(size.width, size.width, bias=False)
        self.key_value: nn.Module = nn.Linear(size.width, 2 * size.width, bias=False)
        self.out: nn.Module = _quiet(nn.Linear(size.width, size.width, bias=False))
        self.up: nn.Module = nn.Linear(size.width, 4 * size.width, bias=False)
        self.down: nn.Module = _quiet(nn.Linear(4 * size.width, size.width, bias=False))

    def forward(self, x_KD: Tensor, queries: Tensor | slice, attend: Attend) -> Tensor:
        return self.mix(x_KD[queries], attend(*self.project(x_KD, queries)))

    def project(self, x_KD: Tensor, queries: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
        normed_KD = self.attention_norm(x_KD)
        q_QHC = self.query(normed_KD[queries]).unflatten(1, (self.heads, -1))
        k_KHC, v_KHC = self.key_value(normed_KD).unflatten(1, (2, self.heads, -1)).unbind(1)
        # Normalised queries and keys, with a gain below 1, keep every logit within ±√C.
        return _of_length(q_QHC, self.sharpness.sigmoid() * math.sqrt(q_QHC.shape[-1])), _of_length(k_KHC, 1), v_KHC

    def mix(self, x_QD: Tensor, attended_QHC: Tensor) -> Tensor:
        x_QD = x_QD + self.out(attended_QHC.flatten(1))
        return torch.add(x_QD, self.down(F.gelu(self.up(self.feed_forward_norm(x_QD)))))


class Encoder(nn.Module):
    """A causal transformer. With a `reach`, each layer sees a window of earlier tokens, and by default no positions.

    The last channels of an output are the user's *taste*: the mean of the items engaged with, as far back as it sees.
    Attention could learn that, but a last token is mostly about its own session, and small logs never teach it more.
    """

    def __init__(self, size: Size, layers: int, reach: int | None = None) -> None:
        super().__init__()
        self.channels = size.width // size.heads
        self.window = reach // layers if reach else size.max_tokens
        self.slopes = [
            0.0 if reach and not size.runtime_alibi else 2 ** (-8 * (head + 1) / size.heads)
            for head in range(size.heads)
        ]
        self.planner: Callable[[Encoder, Tokens], Plan] = plain_plan
        self.widen = nn.Linear(size.input_width, size.width, bias=False)
        self.blocks = nn.ModuleList(Block(size) for _ in range(layers))
        self.norm = nn.RMSNorm(size.width, 1e-6)

    @property
    def device(self) -> torch.device:
        return self.widen.weight.device

    def forward(self, inputs: Inputs, tokens: Tokens) -> Tensor:
        plan = self.planner(self, tokens)
        x_TD = self.widen(inputs.tokens_TI).float()
        for block, (queries, attend) in zip(self.blocks, plan.layers, strict=True):
            x_TD = block(x_TD, queries, attend)
        states_VD = self.norm(F.embedding(plan.outputs, x_TD))
        return torch.cat([states_VD[:, : -self.widen.in_features], self._tastes(inputs.items_TI, tokens)], 1)

    def read(self, embeddings: Embeddings, events: Embedded, views: Views) -> tuple[Ints, Tensor]:
        """All the views in one pass: those that have tokens, and their outputs."""
        served, tokens = views.tokens()
        if not len(served):
            return served, self.norm.weight.new_zeros(0, len(self.norm.weight))
        return served, self(embeddings.of_tokens(events, tokens), tokens)

    def _tastes(self, items_TI: Tensor, tokens: Tokens) -> Tensor:
        tensor, last = partial(torch.as_tensor, device=self.device), tokens.outputs
        engaged = np.flatnonzero((tokens.role == ORGANIC) | (tokens.role == CLICKED))
        oldest = np.maximum(tokens.segment_start[last], tokens.position[last] - self.window * len(self.blocks))
        start, stop = np.searchsorted(tokens.position[engaged], oldest), np.searchsorted(engaged, last, "right")
        # In fp32, the running total would carry the rounding of one user into the next.
        totals_TI = F.pad(F.embedding(tensor(engaged), items_TI).double().cumsum(0), (0, 0, 1, 0))
        sums_VI = F.embedding(tensor(stop), totals_TI) - F.embedding(tensor(start), totals_TI)
        return sums_VI.float() / tensor(stop - start + TASTE_PRIOR)[:, None]


def plain_plan(encoder: Encoder, tokens: Tokens) -> Plan:
    """Every token at every layer, and every pair of tokens."""
    tensor = partial(torch.as_tensor, device=encoder.device)
    position_T, start_T, shared_T = tensor(tokens.position), tensor(tokens.segment_start), tensor(tokens.shared)
    token_T, slopes_H11 = torch.arange(len(position_T), device=encoder.device), tensor(encoder.slopes)[:, None, None]

    def attend(q_THC: Tensor, k_THC: Tensor, v_THC: Tensor) -> Tensor:
        mixed = []
        for token_Q in token_T.split(256):  # or the logits of 8,192 tokens would take 4 GB
            distance_QK = position_T[token_Q, None] - position_T
            earlier_QK = (distance_QK > 0) & (distance_QK <= encoder.window) & (position_T >= start_T[token_Q, None])
            seen_QK = (earlier_QK & shared_T) | (token_Q[:, None] == token_T)
            logits_HQK = torch.einsum("qhc,khc->hqk", q_THC[token_Q], k_THC) - slopes_H11 * distance_QK
            mixed.append(torch.einsum("hqk,khc->qhc", logits_HQK.masked_fill(~seen_QK, -math.inf).softmax(-1), v_THC))
        return torch.cat(mixed)

    return Plan([(slice(None), attend)] * len(encoder.blocks), tensor(tokens.outputs))


class Tower(nn.Module):
    """DCNv2 and then an MLP, beside a linear path that starts as pre-training's retrieval projection."""

    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.crosses = nn.ModuleList(_quiet(nn.Linear(width, width)) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * out), nn.GELU(), _quiet(nn.Linear(4 * out, out)))
        self.direct = nn.Linear(width, out, bias=False)

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for cross in self.crosses:
            x = first * cross(x) + x
        return torch.add(self.mlp(x), self.direct(first))

    @torch.no_grad()
    def start_as(self, projection: Tensor, mean_input: Tensor) -> None:
        """Centred, since retrieval keeps popularity in its means, and a click does not follow that."""
        self.direct.weight.copy_(projection)
        self.mlp.get_parameter("2.bias").sub_(projection @ mean_input)


class Towers(nn.Module):
    """Equation 5: the logit of a click is the inner product of a user's vector and a banner's."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size, variant = manifest.size, manifest.variant
        self.stand_in = nn.Parameter(torch.zeros(size.width))
        """The offline vector of a user with no history."""
        self.gate = nn.Parameter(torch.full((size.width,), 0.1))
        """It starts nearly shut: a vector names its user, and would be learned by heart before it was understood."""
        self.user = Tower(size.width * (variant.has_offline + variant.has_runtime), size.tower_width)
        self.banner = Tower(size.input_width, size.tower_width)
        for tower in (self.user, self.banner):  # each side starts with a constant, so the other can add a bias
            nn.init.normal_(tower.mlp.get_parameter("2.bias"), std=0.1)

    def of_users(self, offline_VD: Tensor | None, runtime_VD: Tensor | None) -> Tensor:
        parts = (None if offline_VD is None else self.gate * offline_VD, runtime_VD)
        users_VW: Tensor = self.user(torch.cat([part for part in parts if part is not None], 1))
        return users_VW


class Model(nn.Module):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size, variant = manifest.size, manifest.variant
        self.manifest = manifest
        self.embeddings = Embeddings(manifest)
        self.offline = Encoder(size, size.offline_layers) if variant.has_offline else None
        self.runtime: Encoder | None = None
        if variant.architecture == "ceiling":
            self.runtime = Encoder(size, size.offline_layers)
        elif variant.has_runtime:
            self.runtime = Encoder(size, size.runtime_layers, variant.recent_tokens)
        self.towers = Towers(manifest)

    def banners_on_top(self, fields: Fields) -> Tensor:
        """Section 4.4: every candidate is scored as if it were in the first position."""
        banners_EW: Tensor = self.towers.banner(self.embeddings(fields).item_EI + self.embeddings.positions[0])
        return banners_EW


def _quiet(layer: nn.Linear) -> nn.Linear:
    """A branch that starts small adds little noise to the stream beside it."""
    for weight in layer.parameters():
        weight.detach().mul_(0.1)
    return layer


def _of_length(x: Tensor, length: Tensor | float) -> Tensor:
    return x.mul(length / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-6))

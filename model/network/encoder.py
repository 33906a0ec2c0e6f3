"""The causal transformer that both encoders are. `fast/apply.py` swaps its `planner`, `run_block` and linear layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.inputs.views import Tokens, Windows
from longhist.model.manifest import Manifest, Size
from longhist.model.network.embeddings import Inputs
from longhist.model.network.interests import Interests
from longhist.model.transfer import upload
from longhist.model.workers import workers_for

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class AttentionPlan:
    """For each layer, the tokens to carry on with and how they attend; then where each view's output is."""

    layers: list[tuple[Tensor | slice, Attend]]
    outputs: Tensor


@dataclass(frozen=True)
class PlannedTokens(Tokens):
    """With the host's work for one encoder's pass already done."""

    plan: AttentionPlan
    pooled: Windows


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(size.width, 1e-6), nn.RMSNorm(size.width, 1e-6)
        self.sharpness = nn.Parameter(torch.full((size.heads, 1), -1.5))
        self.query: nn.Module = nn.Linear(size.width, size.width, bias=False)
        self.key_value: nn.Module = nn.Linear(size.width, 2 * size.width, bias=False)
        self.out: nn.Module = start_small(nn.Linear(size.width, size.width, bias=False))
        self.up: nn.Module = nn.Linear(size.width, 4 * size.width, bias=False)
        self.down: nn.Module = start_small(nn.Linear(4 * size.width, size.width, bias=False))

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
    """Its output is the first channels of a view's last state, and then the interests that it pools from the view.

    With a `reach`, each layer sees a window of earlier tokens, and by default no positions.
    """

    def __init__(self, manifest: Manifest, layers: int, reach: int | None = None) -> None:
        super().__init__()
        size = manifest.size
        self.channels, self.state_width = size.width // size.heads, size.state_width
        self.window = reach // max(layers, 1) if reach else size.max_tokens
        self.reach = self.window * max(layers, 1) if reach else size.max_tokens
        """How many tokens back an output can see."""
        self.slopes = [
            0.0 if reach and not size.runtime_alibi else 2 ** (-8 * (head + 1) / size.heads)
            for head in range(size.heads)
        ]
        # A state in a window has seen tokens beyond the reach, and the last layer is computed for outputs alone.
        self.pooled_depth = 0 if reach else max(layers - 1, 0)
        """Interests are pooled from the states after this many layers."""
        self.planner: Callable[[Encoder, Tokens], AttentionPlan] = plain_plan
        self.run_layers: Callable[[Encoder, Inputs, Tokens], tuple[Tensor, Tensor]] = run_layers
        self.run_block: Callable[[Block, Tensor, Tensor | slice, Attend], Tensor] = Block.__call__
        self.widen = nn.Linear(size.input_width, size.width, bias=False)
        self.blocks = nn.ModuleList(Block(size) for _ in range(layers))
        self.norm = nn.RMSNorm(size.width, 1e-6)
        self.interests = Interests(manifest) if size.interests else None

    @property
    def device(self) -> torch.device:
        return self.widen.weight.device

    def planned(self, tokens: Tokens) -> Tokens:
        """With no workers the plan is left until it is needed, since a CPU's is large."""
        if not workers_for(self.device):
            return tokens
        return PlannedTokens(**vars(tokens), plan=self.planner(self, tokens), pooled=tokens.windows(self.reach))

    def forward(self, inputs: Inputs, tokens: Tokens) -> Tensor:
        last_VD, pooled_TD = self.run_layers(self, inputs, tokens)
        states_VD: Tensor = self.norm(last_VD)[:, : self.state_width]
        if self.interests is None:
            return states_VD
        windows = tokens.pooled if isinstance(tokens, PlannedTokens) else tokens.windows(self.reach)
        return torch.cat([states_VD, self.interests(pooled_TD, inputs, windows)], 1)


def run_layers(encoder: Encoder, inputs: Inputs, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Each view's last state, and every token's state at the depth that interests are pooled from."""
    plan = tokens.plan if isinstance(tokens, PlannedTokens) else encoder.planner(encoder, tokens)
    x_TD = pooled_TD = encoder.widen(inputs.tokens_TI).float()
    for depth, (block, (queries, attend)) in enumerate(zip(encoder.blocks, plan.layers, strict=True), 1):
        x_TD = encoder.run_block(cast(Block, block), x_TD, queries, attend)
        pooled_TD = x_TD if depth == encoder.pooled_depth else pooled_TD
    return F.embedding(plan.outputs, x_TD), pooled_TD


def plain_plan(encoder: Encoder, tokens: Tokens) -> AttentionPlan:
    """Every token at every layer, and every pair of tokens."""
    tensor = partial(upload, device=encoder.device)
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

    return AttentionPlan([(slice(None), attend)] * len(encoder.blocks), tensor(tokens.outputs))


def start_small(layer: nn.Linear) -> nn.Linear:
    """A branch that starts small adds little noise to the stream beside it."""
    for weight in layer.parameters():
        weight.detach().mul_(0.1)
    return layer


def _of_length(x: Tensor, length: Tensor | float) -> Tensor:
    return x.mul(length / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-6))

"""The tuned plan of a pass: only the tokens that an output depends on, and only the keys that can matter to them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longhist.model.inputs.history import Ints
from longhist.model.inputs.views import Tokens
from longhist.model.network.encoder import Attend, AttentionPlan, Encoder

QUERIES_PER_TILE = 128
KEY_STEP = 64
NEGLIGIBLE = 1e-3
"""The most of a head's attention that can lie beyond its band."""

Kernel = Callable[[Encoder, Tokens, Ints, Ints], Attend]
"""Prepares the attention of some of the tokens, the queries, to some others, the keys."""


def bands(encoder: Encoder) -> list[int]:
    """How far back each head looks. Logits lie within ±√C, so past this ALiBi leaves a key nothing to speak of."""
    span = 2 * math.sqrt(encoder.channels) - math.log(NEGLIGIBLE)
    return [min(math.ceil(span / slope), encoder.window) if slope else encoder.window for slope in encoder.slopes]


def earliest_seen(encoder: Encoder, tokens: Tokens) -> Ints:
    """For each token, the first position that it attends to."""
    return np.maximum(tokens.segment_start, tokens.position - encoder.window)


def tuned_plan(kernel: Kernel, encoder: Encoder, tokens: Tokens) -> AttentionPlan:
    """Work back from the outputs: a layer's queries are the keys that the layer above needs."""
    count, tensor = len(tokens.position), partial(torch.as_tensor, device=encoder.device)
    first_key = np.searchsorted(tokens.position, earliest_seen(encoder, tokens))
    queries, outputs = np.unique(tokens.outputs, return_inverse=True)
    layers: list[tuple[Tensor | slice, Attend]] = []
    for depth in reversed(range(len(encoder.blocks))):
        edges = np.bincount(first_key[queries], minlength=count + 1) - np.bincount(queries + 1, minlength=count + 1)
        keys = np.flatnonzero(np.cumsum(edges)) if depth > encoder.pooled_depth else np.arange(count)
        if len(keys) > len(queries):
            layers.append((tensor(np.searchsorted(keys, queries)), kernel(encoder, tokens, queries, keys)))
        elif layers and isinstance(layers[-1][0], slice):
            layers.append(layers[-1])
        else:
            layers.append((slice(None), kernel(encoder, tokens, queries, keys)))
        queries = keys
    return AttentionPlan(layers[::-1], tensor(outputs if layers else tokens.outputs))


@dataclass(frozen=True)
class Tile:
    heads: slice
    queries: slice
    keys: slice
    slopes_H11: Tensor
    distance_QK: Tensor
    """Infinite where the query does not see the key."""

    def weights(self, q_HQC: Tensor, k_HKC: Tensor) -> Tensor:
        # bf16 has 8 bits of precision: past 256, neighbouring distances would get the same bias.
        logits_HQK = torch.bmm(q_HQC[self.heads, self.queries], k_HKC[self.heads, self.keys].mT).float()
        return logits_HQK.addcmul_(self.slopes_H11, self.distance_QK, value=-1).softmax(-1).to(q_HQC.dtype)


def tiled(encoder: Encoder, tokens: Tokens, queries: Ints, keys: Ints, dtype: torch.dtype = torch.float32) -> Attend:
    """Matrix products over tiles that fit a CPU's cache."""
    tiles = list(_tiles(encoder, tokens, queries, keys))

    def attend(*qkv_THC: Tensor) -> Tensor:
        apply: Callable[..., Tensor] = _TiledAttention.apply
        mixed_HQC = apply(tiles, *(part.to(dtype).transpose(0, 1) for part in qkv_THC))
        return mixed_HQC.transpose(0, 1)

    return attend


def _tiles(encoder: Encoder, tokens: Tokens, queries: Ints, keys: Ints) -> Iterator[Tile]:
    tensor = partial(torch.as_tensor, device=encoder.device)
    # Without ALiBi the slope must still turn an infinite distance into an infinite bias.
    slopes_H11, band_H = tensor(encoder.slopes).clamp(min=1e-30)[:, None, None], np.array(bands(encoder))
    earliest, position = earliest_seen(encoder, tokens), tokens.position.astype(np.float32)
    key_position, own_key = tokens.position[keys], np.searchsorted(keys, queries)
    shared_position = np.where(tokens.shared, position, np.inf)[keys]
    for begin in range(0, len(queries), QUERIES_PER_TILE):
        rows = slice(begin, begin + QUERIES_PER_TILE)
        token, stop = queries[rows], own_key[rows][-1] + 1
        lowest = np.searchsorted(key_position, earliest[token].min())
        starts = np.searchsorted(key_position, tokens.position[token[0]] - band_H)
        starts = np.maximum(lowest, stop + (starts - stop) // KEY_STEP * KEY_STEP)
        seen = shared_position[starts.min() : stop]
        distance = position[token, None] - seen
        distance[(distance <= 0) | (seen < earliest[token, None].astype(np.float32))] = np.inf
        distance[np.arange(len(token)), own_key[rows] - starts.min()] = 0
        distance_QK, head = tensor(distance), 0
        for start, alike in groupby(starts.tolist()):
            heads = slice(head, head := head + len(list(alike)))
            yield Tile(heads, rows, slice(start, stop), slopes_H11[heads], distance_QK[:, start - stop :])


class _TiledAttention(torch.autograd.Function):
    """Autograd would keep every tile's weights, and give each tile a gradient the size of all the keys."""

    @staticmethod
    def forward(ctx: Any, tiles: list[Tile], q_HQC: Tensor, k_HKC: Tensor, v_HKC: Tensor) -> Tensor:
        mixed_HQC, k_HKC, v_HKC = torch.empty_like(q_HQC), k_HKC.contiguous(), v_HKC.contiguous()
        for tile in tiles:
            mixed_HQC[tile.heads, tile.queries] = torch.bmm(tile.weights(q_HQC, k_HKC), v_HKC[tile.heads, tile.keys])
        ctx.tiles = tiles
        ctx.save_for_backward(q_HQC, k_HKC, v_HKC, mixed_HQC)
        return mixed_HQC

    @staticmethod
    def backward(ctx: Any, grad_HQC: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        q_HQC, k_HKC, v_HKC, mixed_HQC = ctx.saved_tensors
        dq_HQC = torch.empty_like(q_HQC)
        dk_HKC, dv_HKC = (torch.zeros_like(k_HKC, dtype=torch.float32) for _ in range(2))
        expected_HQ1 = (grad_HQC * mixed_HQC).sum(-1, keepdim=True)
        for tile in ctx.tiles:
            queries, keys = (tile.heads, tile.queries), (tile.heads, tile.keys)
            weights_HQK, tile_grad_HQC = tile.weights(q_HQC, k_HKC), grad_HQC[queries]
            dlogits_HQK = torch.bmm(tile_grad_HQC, v_HKC[keys].mT).sub_(expected_HQ1[queries]).mul_(weights_HQK)
            dq_HQC[queries] = torch.bmm(dlogits_HQK, k_HKC[keys])
            dk_HKC[keys].add_(torch.bmm(dlogits_HQK.mT, q_HQC[queries]))
            dv_HKC[keys].add_(torch.bmm(weights_HQK.mT, tile_grad_HQC))
        return None, dq_HQC, dk_HKC, dv_HKC

"""Attention on a CPU: matrix products over tiles that fit the cache, and that cover only each head's band.

Logits are bounded, so softmax need not subtract their maximum: a tile's weights are one `exp2`, which costs a third
of a softmax, and only the much smaller result is divided by their total.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longhist.model.fast.attention import earliest_seen
from longhist.model.inputs.history import Ints
from longhist.model.inputs.views import Tokens
from longhist.model.network.encoder import Attend, Encoder
from longhist.model.transfer import upload

QUERIES_PER_TILE = 128
KEY_STEP = 32
"""A tile's keys are a multiple of this many, since oneDNN generates code for each new shape."""
LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Tile:
    heads: slice
    queries: slice
    keys: slice
    slopes_H11: Tensor
    distance_QK: Tensor
    """Infinite where the query does not see the key."""

    def transposed(self, all_HKC: Tensor) -> Tensor:
        """Its keys or values. oneDNN reads a dense transpose as it is, but a slice's is copied element by element."""
        some_HKC = all_HKC[self.heads, self.keys]
        return some_HKC.flatten().view(some_HKC.shape).mT

    def weights(self, q_HQC: Tensor, k_HKC: Tensor) -> Tensor:
        """Not yet divided by their total. Rounding is relative, so a bias is coarse only where its weight is tiny."""
        logits_HQK = torch.bmm(q_HQC[self.heads, self.queries], self.transposed(k_HKC))
        return logits_HQK.addcmul_(self.slopes_H11, self.distance_QK, value=-LOG2_E).exp2_()


def tiled(encoder: Encoder, tokens: Tokens, queries: Ints, keys: Ints, *, band_H: Ints, dtype: torch.dtype) -> Attend:
    tiles = list(_tiles(encoder, tokens, queries, keys, band_H, dtype))

    def attend(*qkv_THC: Tensor) -> Tensor:
        apply: Callable[..., Tensor] = _TiledAttention.apply
        return apply(tiles, *(part.to(dtype).transpose(0, 1) for part in qkv_THC)).transpose(0, 1)

    return attend


def _tiles(
    encoder: Encoder, tokens: Tokens, queries: Ints, keys: Ints, band_H: Ints, dtype: torch.dtype
) -> Iterator[Tile]:
    tensor = partial(upload, device=encoder.device, dtype=dtype)
    # Without ALiBi the slope must still turn an infinite distance into an infinite bias.
    slopes_H11 = tensor(encoder.slopes).clamp(min=1e-30)[:, None, None]
    earliest, position = earliest_seen(encoder, tokens), tokens.position.astype(np.float32)
    key_position, own_key = tokens.position[keys], np.searchsorted(keys, queries)
    shared_position = np.where(tokens.shared, position, -np.inf)[keys]
    for begin in range(0, len(queries), QUERIES_PER_TILE):
        rows = slice(begin, begin + QUERIES_PER_TILE)
        token, stop = queries[rows], own_key[rows][-1] + 1
        starts = np.searchsorted(key_position, np.maximum(earliest[token].min(), tokens.position[token[0]] - band_H))
        starts = np.maximum(0, stop + (starts - stop) // KEY_STEP * KEY_STEP)
        first = starts.min()
        distance = position[token, None] - shared_position[first:stop]
        # Only the first keys can be too old for some query, and only the last too new.
        old, new = np.searchsorted(key_position[first:stop], [earliest[token].max(), tokens.position[token[0]]])
        np.copyto(distance[:, :old], np.inf, where=key_position[first : first + old] < earliest[token, None])
        np.copyto(distance[:, new:], np.inf, where=distance[:, new:] <= 0)
        distance[np.arange(len(token)), own_key[rows] - first] = 0
        distance_QK, head = tensor(distance), 0
        for start, alike in groupby(starts.tolist()):
            heads = slice(head, head := head + len(list(alike)))
            yield Tile(heads, rows, slice(start, stop), slopes_H11[heads], distance_QK[:, start - stop :])


class _TiledAttention(torch.autograd.Function):
    """Autograd would keep every tile's weights, and give each tile a gradient the size of all the keys."""

    @staticmethod
    def forward(ctx: Any, tiles: list[Tile], q_HQC: Tensor, k_HKC: Tensor, v_HKC: Tensor) -> Tensor:
        mixed_HQC, total_HQ1 = torch.empty_like(q_HQC), q_HQC.new_empty(*q_HQC.shape[:2], 1)
        q_HQC, k_HKC, v_HKC = (part.contiguous() for part in (q_HQC * LOG2_E, k_HKC, v_HKC))
        for tile in tiles:
            weights_HQK = tile.weights(q_HQC, k_HKC)
            total_HQ1[tile.heads, tile.queries] = weights_HQK.sum(-1, keepdim=True)
            mixed_HQC[tile.heads, tile.queries] = torch.bmm(weights_HQK, v_HKC[tile.heads, tile.keys])
        ctx.tiles = tiles
        ctx.save_for_backward(q_HQC, k_HKC, v_HKC, mixed_HQC.div_(total_HQ1), total_HQ1)
        return mixed_HQC

    @staticmethod
    def backward(ctx: Any, grad_HQC: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        q_HQC, k_HKC, v_HKC, mixed_HQC, total_HQ1 = ctx.saved_tensors
        dq_HQC, grad_HQC = torch.empty_like(mixed_HQC), (grad_HQC / total_HQ1).contiguous()
        dk_HKC, dv_HKC = (torch.zeros_like(k_HKC, dtype=torch.float32) for _ in range(2))
        expected_HQ1 = (grad_HQC * mixed_HQC).sum(-1, keepdim=True)
        for tile in ctx.tiles:
            queries, keys = (tile.heads, tile.queries), (tile.heads, tile.keys)
            weights_HQK, tile_grad_HQC = tile.weights(q_HQC, k_HKC), grad_HQC[queries]
            dlogits_HQK = torch.bmm(tile_grad_HQC, tile.transposed(v_HKC)).sub_(expected_HQ1[queries]).mul_(weights_HQK)
            dq_HQC[queries] = torch.bmm(dlogits_HQK, k_HKC[keys])
            dk_HKC[keys].add_(torch.bmm(dlogits_HQK.mT, q_HQC[queries]))
            dv_HKC[keys].add_(torch.bmm(weights_HQK.mT, tile_grad_HQC))
        return None, dq_HQC, dk_HKC.div_(LOG2_E), dv_HKC

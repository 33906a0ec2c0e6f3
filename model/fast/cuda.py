"""Attention on a GPU: FlexAttention over packed users, for inference and training alike."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from longhist.model.fast.attention import earliest_seen
from longhist.model.inputs.history import Ints
from longhist.model.inputs.views import Tokens
from longhist.model.network.encoder import Attend, Encoder

BLOCK = 128


def flex(encoder: Encoder, tokens: Tokens, queries: Ints, keys: Ints, *, band_H: Ints, dtype: torch.dtype) -> Attend:
    """Each head visits only the blocks of keys in its band. They are listed directly, with no mask of all pairs."""
    tensor = partial(torch.as_tensor, dtype=torch.int32, device=encoder.device)
    # The kernel reads whole blocks, so the last query and the last key are repeated to fill theirs.
    real_queries, real_keys, own_key = len(queries), len(keys), _whole_blocks(np.searchsorted(keys, queries))
    shared = np.pad(tokens.shared[keys], (0, -real_keys % BLOCK))
    queries, keys = _whole_blocks(queries), _whole_blocks(keys)
    position, earliest, key_position = (
        tokens.position[queries],
        earliest_seen(encoder, tokens)[queries],
        tokens.position[keys],
    )

    oldest_HQ = np.maximum(earliest, position - band_H[:, None])
    first_HB = np.searchsorted(key_position, oldest_HQ.reshape(len(oldest_HQ), -1, BLOCK).min(2)) // BLOCK
    counts_HB, key_blocks = own_key[BLOCK - 1 :: BLOCK] // BLOCK + 1 - first_HB, len(keys) // BLOCK
    blocks_HBB = (tensor(first_HB)[..., None] + tensor(np.arange(key_blocks))) % key_blocks

    position_Q, earliest_Q, own_key_Q, position_K = map(tensor, (position, earliest, own_key, key_position))
    shared_position_K = tensor(np.where(shared, key_position, -1))
    slopes_H = torch.as_tensor(encoder.slopes, device=encoder.device)

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        earlier = (shared_position_K[key] >= earliest_Q[query]) & (position_K[key] < position_Q[query])
        return earlier | (key == own_key_Q[query])

    def alibi(logit: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return logit - slopes_H[head] * (position_Q[query] - position_K[key])

    mask = BlockMask.from_kv_blocks(tensor(counts_HB)[None], blocks_HBB[None], BLOCK_SIZE=BLOCK, mask_mod=sees)

    def attend(*qkv_THC: Tensor) -> Tensor:
        q, k, v = (F.pad(part.to(dtype), (0, 0, 0, 0, 0, -len(part) % BLOCK)).transpose(0, 1)[None] for part in qkv_THC)
        return _compiled()(q, k, v, alibi, mask, scale=1.0)[0, :, :real_queries].transpose(0, 1)

    return attend


@cache
def _compiled() -> Callable[..., Tensor]:
    compiled: Callable[..., Tensor] = torch.compile(flex_attention)
    return compiled


def _whole_blocks(values: Ints) -> Ints:
    return np.pad(values, (0, -len(values) % BLOCK), "edge")

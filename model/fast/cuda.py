"""A layer on a GPU: one compiled function around FlexAttention, for inference and training alike.

Tokens are padded to whole blocks, so one compilation serves every batch and every layer. There is another for each
precision, model size and gradient mode. Each is checked the first time that it runs, and none can fall back to
unfused attention, which would take hundreds of gigabytes.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, FlexKernelOptions, flex_attention

from longhist.model.fast.attention import earliest_seen
from longhist.model.fast.layer_check import KernelError, check_layer
from longhist.model.fast.tiles import tiled
from longhist.model.inputs.history import Ints
from longhist.model.inputs.views import Tokens
from longhist.model.network.encoder import Attend, Block, Encoder
from longhist.model.transfer import upload

BLOCK = 128
MIN_TOKENS = 2 * BLOCK
"""torch.compile would treat a single block as a special case."""
MAX_COMPILATIONS = 64

_numbers, _checked = itertools.count(), set[int]()


@dataclass(frozen=True, kw_only=True)
class FlexAttention:
    """In names, Q and K count queries and keys with their padding, and M and N count their blocks."""

    slopes_H: Tensor
    position_Q: Tensor
    earliest_Q: Tensor
    own_key_Q: Tensor
    position_K: Tensor
    shared_position_K: Tensor
    """-1 for a key that no other token reads."""
    key_counts_1HM: Tensor
    key_blocks_1HMN: Tensor
    query_counts_1HN: Tensor | None
    query_blocks_1HNM: Tensor | None
    """The same lists turned round, for the backward pass."""
    dtype: torch.dtype
    real_queries: int
    real_keys: int
    twin: Callable[[], Attend]
    """Prepares the same attention with no compiler and no padding."""

    def sees(self, _batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        position = self.shared_position_K[key]
        is_earlier = (position >= self.earliest_Q[query]) & (position < self.position_Q[query])
        return is_earlier | (key == self.own_key_Q[query])

    def alibi(self, logit: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return logit - self.slopes_H[head] * (self.position_Q[query] - self.position_K[key])

    def block_mask(self) -> BlockMask:
        """FlexAttention counts a function's arguments, and would count `self`: hence the lambdas."""
        return BlockMask(
            seq_lengths=(len(self.position_Q), len(self.position_K)),
            kv_num_blocks=self.key_counts_1HM,
            kv_indices=self.key_blocks_1HMN,
            q_num_blocks=self.query_counts_1HN,
            q_indices=self.query_blocks_1HNM,
            full_kv_num_blocks=None,
            full_kv_indices=None,
            full_q_num_blocks=None,
            full_q_indices=None,
            BLOCK_SIZE=(BLOCK, BLOCK),
            mask_mod=lambda batch, head, query, key: self.sees(batch, head, query, key),
        )

    def __call__(self, *qkv_THC: Tensor) -> Tensor:
        q, k, v = (part.to(self.dtype).transpose(0, 1)[None] for part in qkv_THC)
        mixed_1HQC = flex_attention(
            q,
            k,
            v,
            lambda logit, batch, head, query, key: self.alibi(logit, batch, head, query, key),
            self.block_mask(),
            scale=1.0,
            kernel_options=_kernel_options(q),
        )
        return mixed_1HQC[0].transpose(0, 1)


def _kernel_options(q: Tensor) -> FlexKernelOptions:
    """With this mask and bias, the default tiles spill registers. `make check-gpu` holds these to spilling none."""
    options: dict[str, int] = {"IS_DIVISIBLE": True, "BLOCKS_ARE_CONTIGUOUS": True, "num_warps": 8}
    if q.dtype == torch.float32:
        options |= {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 16, "fwd_num_stages": 2}
    else:
        options |= {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64}
        if q.is_cuda and not _is_hopper(q.device):
            options |= {"bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 128, "bwd_BLOCK_M2": 128, "bwd_BLOCK_N2": 32}
            options |= {"bwd_num_stages": 2}
    return cast(FlexKernelOptions, options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def flex(
    encoder: Encoder, tokens: Tokens, queries: Ints, keys: Ints, *, band_H: Ints, dtype: torch.dtype, backward: bool
) -> FlexAttention:
    """Each head visits only the blocks of keys in its band. They are listed directly, with no mask of all pairs."""
    ints, floats = (partial(upload, device=encoder.device, dtype=kind) for kind in (torch.int32, torch.float32))
    own_key_Q, position_K = _padded(np.searchsorted(keys, queries)), _padded(tokens.position[keys])
    position_Q, earliest_Q = position_K[own_key_Q], _padded(earliest_seen(encoder, tokens)[queries])
    shared_K = np.pad(tokens.shared[keys], (0, len(position_K) - len(keys)))

    # Positions never decrease, so a block of queries reads one run of key blocks, and the other way round.
    oldest_HM = np.maximum(earliest_Q[::BLOCK], position_Q[::BLOCK] - band_H[:, None])
    first_HM, last_M = np.searchsorted(position_K, oldest_HM) // BLOCK, own_key_Q[BLOCK - 1 :: BLOCK] // BLOCK
    key_block_N = np.arange(len(position_K) // BLOCK)
    start_HN = np.tile(np.searchsorted(last_M, key_block_N), (len(band_H), 1))
    stop_HN = np.stack([np.searchsorted(first_M, key_block_N, "right") for first_M in first_HM])

    def listed(start: Ints, stop: Ints, among: int) -> tuple[Tensor, Tensor]:
        return ints(stop - start)[None], (ints(start)[None, :, :, None] + ints(np.arange(among))) % among

    key_counts_1HM, key_blocks_1HMN = listed(first_HM, last_M + 1, len(key_block_N))
    query_counts_1HN, query_blocks_1HNM = listed(start_HN, stop_HN, len(last_M)) if backward else (None, None)
    return FlexAttention(
        slopes_H=floats(encoder.slopes),
        position_Q=floats(position_Q),
        earliest_Q=floats(earliest_Q),
        own_key_Q=ints(own_key_Q),
        position_K=floats(position_K),
        shared_position_K=floats(np.where(shared_K, position_K, -1)),
        key_counts_1HM=key_counts_1HM,
        key_blocks_1HMN=key_blocks_1HMN,
        query_counts_1HN=query_counts_1HN,
        query_blocks_1HNM=query_blocks_1HNM,
        dtype=dtype,
        real_queries=len(queries),
        real_keys=len(keys),
        twin=partial(tiled, encoder, tokens, queries, keys, band_H=band_H, dtype=dtype),
    )


def _padded(values: Ints) -> Ints:
    return np.pad(values, (0, max(-len(values) % BLOCK, MIN_TOKENS - len(values))), "edge")


def run_block(block: Block, x_KD: Tensor, _queries: Tensor | slice, attend: Attend) -> Tensor:
    """The result ends in rows of padding, which the next layer expects."""
    assert isinstance(attend, FlexAttention)
    if padding := len(attend.position_K) - len(x_KD):
        x_KD = F.pad(x_KD, (0, 0, 0, padding))
    x_QD, _, compilation = run_compiled(block, x_KD, attend)
    if compilation not in _checked:
        queries = attend.own_key_Q[: attend.real_queries]
        fast = partial(run_compiled, block, attend=attend)
        check_layer(block, x_KD, queries, attend.real_keys, lambda x: fast(x)[:2], attend.twin())
        _checked.add(compilation)
    return x_QD


def run_compiled(block: Block, x_KD: Tensor, attend: FlexAttention) -> tuple[Tensor, Tensor, int]:
    """The layer's result, its attention's, and the number of the compilation that ran."""
    maybe_mark_dynamic(x_KD, 0)
    for name, tensor in vars(attend).items():
        if isinstance(tensor, Tensor) and name != "slopes_H":
            maybe_mark_dynamic(tensor, list(range(2, tensor.ndim)) or 0)
    with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS):
        return _layer(block, x_KD, attend)


# With `fullgraph`, what cannot be compiled is an error, and so is reaching the limit of compilations.
# Mixed-order reductions would compile the backward pass again on each side of a number of tokens.
@torch.compile(fullgraph=True, dynamic=False, options={"triton.mix_order_reduction": False})
def _layer(block: Block, x_KD: Tensor, attend: FlexAttention) -> tuple[Tensor, Tensor, int]:
    if not torch.compiler.is_compiling():
        raise KernelError("torch.compile is switched off, so attention would run unfused.")
    attended_QHC = attend(*block.project(x_KD, attend.own_key_Q))
    return block.mix(x_KD[attend.own_key_Q], attended_QHC), attended_QHC.detach(), _next_number()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _next_number() -> int:
    """Runs when its caller is compiled, and not when that runs."""
    return next(_numbers)

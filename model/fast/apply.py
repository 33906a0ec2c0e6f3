"""Each fast path as a step that is applied to a plain encoder, and the steps that inference and training take."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longhist.model.fast.attention import bands_of, tuned_plan
from longhist.model.fast.linear import KERNELS, Emulated
from longhist.model.fast.memory import keep_freed_memory
from longhist.model.fast.precision import MIN_WIDTH, has_bf16
from longhist.model.fast.tiles import tiled
from longhist.model.manifest import Precision
from longhist.model.network.encoder import Attend, Block, Encoder

CACHED_ROWS = 256
"""For each thread."""
KEPT_VALUES = 2**22
"""Training on a CPU keeps a layer's activations up to this many tokens times width, and recomputes larger ones."""


def tune(encoder: Encoder, precision: Precision, *, emulate: bool = False, compiled: bool = True) -> None:
    """For inference. With `emulate`, round as the kernels do but multiply in fp32, on any device."""
    # Emulation always rounds attention too, so that its verdict does not depend on the machine that gives it.
    dtype = torch.bfloat16 if precision != "fp32" and (emulate or has_bf16(encoder.device)) else torch.float32
    if encoder.device.type == "cuda" and compiled and not emulate:
        apply_compiled_layers(encoder, dtype, frozen=True)
    else:
        apply_tiled_attention(encoder, dtype, frozen=True)
        if encoder.device.type == "cpu" and encoder.widen.out_features >= MIN_WIDTH:
            apply_chunks(encoder, dtype)
    if precision != "fp32":
        apply_linear_layers(encoder, partial(Emulated, precision=precision) if emulate else KERNELS[precision])


def tune_for_training(encoder: Encoder, dtype: torch.dtype) -> None:
    if encoder.device.type == "cuda":
        apply_compiled_layers(encoder, dtype)
    else:
        apply_tiled_attention(encoder, dtype)
        apply_recomputation(encoder, KEPT_VALUES)
        keep_freed_memory(encoder)


def apply_tiled_attention(encoder: Encoder, dtype: torch.dtype, *, frozen: bool = False) -> None:
    encoder.planner = partial(tuned_plan, partial(tiled, band_H=bands_of(encoder, frozen=frozen), dtype=dtype))


def apply_compiled_layers(encoder: Encoder, dtype: torch.dtype, *, frozen: bool = False) -> None:
    """FlexAttention, with norms, GELU and quantising fused with their neighbours."""
    from longhist.model.fast import cuda  # the compiler is slow to import

    flex = partial(cuda.flex, band_H=bands_of(encoder, frozen=frozen), dtype=dtype, backward=not frozen)
    encoder.planner, encoder.run_block = partial(tuned_plan, flex), cuda.run_block


def apply_chunks(encoder: Encoder, dtype: torch.dtype) -> None:
    """A few rows at a time on either side of attention, or every step would go through main memory."""

    def run_block(block: Block, x_KD: Tensor, queries: Tensor | slice, attend: Attend) -> Tensor:
        rows = CACHED_ROWS * torch.get_num_threads()
        if len(x_KD) <= rows or not isinstance(queries, slice):
            return block.forward(x_KD, queries, attend)
        # Attention wants each head's tokens together. One copy transposes, rounds and joins them.
        qkv_3THC = x_KD.new_empty(3, block.heads, len(x_KD), encoder.channels, dtype=dtype).transpose(1, 2)
        chunks = x_KD.split(rows)
        for chunk, places in zip(chunks, qkv_3THC.split(rows, 1), strict=True):
            torch._foreach_copy_(places.unbind(), block.project(chunk, queries))
        return torch.cat(list(map(block.mix, chunks, attend(*qkv_3THC).split(rows))))

    for block in encoder.blocks:
        for name, child in list(block.named_children()):
            if isinstance(child, nn.RMSNorm):
                block.add_module(name, ThreePassNorm(child))
    encoder.run_block = run_block


class ThreePassNorm(nn.Module):
    """On a CPU, `nn.RMSNorm` squares, sums and multiplies twice, each into a new tensor."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.eps or 0

    def forward(self, x_TD: Tensor) -> Tensor:
        mean_square_T1 = torch.linalg.vector_norm(x_TD, dim=1, keepdim=True).square() / x_TD.shape[1]
        return (x_TD * self.weight).mul_((mean_square_T1 + self.eps).rsqrt())


def apply_recomputation(encoder: Encoder, kept_values: int = 0) -> None:
    """A layer with a larger input than `kept_values` keeps only that, and runs again in the backward pass.

    The gradients are the same, for a third more time and about a tenth of the memory.
    """
    keeping = encoder.run_block

    def run_block(block: Block, x_KD: Tensor, queries: Tensor | slice, attend: Attend) -> Tensor:
        run = keeping if x_KD.numel() <= kept_values else partial(checkpoint, keeping, use_reentrant=False)
        x_QD: Tensor = run(block, x_KD, queries, attend)
        return x_QD

    encoder.run_block = run_block


def apply_linear_layers(encoder: Encoder, kernel: Callable[[Tensor], nn.Module]) -> None:
    for block in encoder.blocks:
        for name, child in list(block.named_children()):
            if isinstance(child, nn.Linear):
                block.add_module(name, kernel(child.weight.detach()))

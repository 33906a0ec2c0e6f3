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

    def project(block: Block, x_KD: Tensor) -> list[Tensor]:
        return [part_THC.to(dtype).transpose(0, 1) for part_THC in block.project(x_KD, slice(None))]

    def run_block(block: Block, x_KD: Tensor, queries: Tensor | slice, attend: Attend) -> Tensor:
        if len(x_KD) <= CACHED_ROWS or not isinstance(queries, slice):
            return block.forward(x_KD, queries, attend)
        chunks = x_KD.split(CACHED_ROWS)
        parts = zip(*(project(block, chunk) for chunk in chunks), strict=True)
        attended_QHC = attend(*(torch.cat(part, 1).transpose(0, 1) for part in parts))
        return torch.cat(list(map(block.mix, chunks, attended_QHC.split(CACHED_ROWS))))

    encoder.run_block = run_block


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

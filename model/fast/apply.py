"""Each fast path as a step that is applied to a plain encoder, and the steps that inference and training take."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longhist.model.fast.attention import bands_of, tuned_plan
from longhist.model.fast.linear import KERNELS, Emulated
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
        apply_flex_attention(encoder, dtype, frozen=True)
        apply_compile(encoder)
    else:
        apply_tiled_attention(encoder, dtype, frozen=True)
        if encoder.device.type == "cpu" and encoder.widen.out_features >= MIN_WIDTH:
            apply_chunks(encoder, dtype)
    if precision != "fp32":
        apply_linear_layers(encoder, partial(Emulated, precision=precision) if emulate else KERNELS[precision])


def tune_for_training(encoder: Encoder, dtype: torch.dtype) -> None:
    if encoder.device.type == "cuda":
        apply_flex_attention(encoder, dtype)
        apply_compile(encoder)
    else:
        apply_tiled_attention(encoder, dtype)
        apply_recomputation(encoder)


def apply_tiled_attention(encoder: Encoder, dtype: torch.dtype, *, frozen: bool = False) -> None:
    encoder.planner = partial(tuned_plan, partial(tiled, band_H=bands_of(encoder, frozen=frozen), dtype=dtype))


def apply_flex_attention(encoder: Encoder, dtype: torch.dtype, *, frozen: bool = False) -> None:
    from longhist.model.fast.cuda import flex

    encoder.planner = partial(tuned_plan, partial(flex, band_H=bands_of(encoder, frozen=frozen), dtype=dtype))


def apply_compile(encoder: Encoder) -> None:
    """Compile what lies on either side of attention, which fuses norms, GELU and quantising with their neighbours."""
    project, mix = torch.compile(Block.project, dynamic=True), torch.compile(Block.mix, dynamic=True)

    def run_block(block: Block, x_KD: Tensor, queries: Tensor | slice, attend: Attend) -> Tensor:
        return mix(block, x_KD[queries], attend(*project(block, x_KD, queries)))

    encoder.run_block = run_block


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


def apply_recomputation(encoder: Encoder) -> None:
    """At the paper's size, keeping every layer's activations takes over a megabyte a token."""

    def run_block(block: Block, x_KD: Tensor, queries: Tensor | slice, attend: Attend) -> Tensor:
        run = block if x_KD.numel() <= KEPT_VALUES else partial(checkpoint, block, use_reentrant=False)
        x_QD: Tensor = run(x_KD, queries, attend)
        return x_QD

    encoder.run_block = run_block


def apply_linear_layers(encoder: Encoder, kernel: Callable[[Tensor], nn.Module]) -> None:
    for block in encoder.blocks:
        for name, child in list(block.named_children()):
            if isinstance(child, nn.Linear):
                block.add_module(name, kernel(child.weight.detach()))

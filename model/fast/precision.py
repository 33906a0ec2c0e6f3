"""Linear layers in fewer bits, and which of them this hardware is good at.

Each token has a scale of its own, so its neighbours in a batch cannot change its result.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.fast.attention import Kernel, tiled, tuned_plan
from longhist.model.manifest import Manifest, ModelError, Precision
from longhist.model.network import Block, Encoder

MIN_WIDTH = 256
"""In a narrower model, converting the numbers costs more than multiplying them."""
FP8_MAX = 448.0
CACHED_ROWS = 512


def find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise ModelError(f'The device is "{name}", but torch {torch.__version__} finds no CUDA GPU here.')
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def training_dtype(manifest: Manifest, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bf16(device) and manifest.width >= MIN_WIDTH else torch.float32


def precisions_for(manifest: Manifest, device: torch.device) -> list[Precision]:
    """Those that suit both the weights and the hardware, fastest first."""
    on_gpu, wide = device.type == "cuda", manifest.width >= MIN_WIDTH
    suits: dict[Precision, bool] = {
        "int8": wide and not on_gpu and torch.backends.cpu.get_cpu_capability().startswith("AVX"),
        "fp8": wide and on_gpu and torch.cuda.get_device_capability(device) >= (9, 0),
        "bf16": wide and has_bf16(device),
    }
    return [*(name for name, suited in suits.items() if suited and name in manifest.precisions), "fp32"]


def use_tuned_attention(encoder: Encoder, dtype: torch.dtype, *, compiled: bool = True) -> None:
    kernel: Kernel = partial(tiled, dtype=dtype)
    if encoder.device.type == "cuda" and compiled:
        from longhist.model.fast.cuda import flex, fuse

        fuse(encoder)
        kernel = partial(flex, dtype=dtype)
    encoder.planner = partial(tuned_plan, kernel)


def tune(encoder: Encoder, precision: Precision, *, emulate: bool = False, compiled: bool = True) -> None:
    """Swap in the fast kernels, for inference. With `emulate`, round as they do but multiply in fp32, on any device."""
    lower = precision != "fp32" and has_bf16(encoder.device)
    use_tuned_attention(encoder, torch.bfloat16 if lower else torch.float32, compiled=compiled and not emulate)
    if encoder.device.type == "cpu" and encoder.widen.out_features >= MIN_WIDTH:
        for block in encoder.blocks:
            vars(block)["mix"] = partial(_in_pieces, partial(Block.mix, cast(Block, block)))
    if precision != "fp32":
        for block, name, linear in _linear_layers(encoder):
            weight_OI = linear.weight.detach()
            setattr(block, name, Emulated(weight_OI, precision) if emulate else KERNELS[precision](weight_OI))


def _in_pieces(mix: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """A long history's feed-forward would otherwise go through main memory at every step."""
    pieces = -(-len(rows[0]) // CACHED_ROWS)
    return torch.cat([mix(*piece) for piece in zip(*(part.chunk(pieces) for part in rows), strict=True)])


def _linear_layers(encoder: Encoder) -> Iterator[tuple[nn.Module, str, nn.Linear]]:
    for block in encoder.blocks:
        for name, child in list(block.named_children()):
            if isinstance(child, nn.Linear):
                yield block, name, child


def to_int7(weight_OI: Tensor) -> tuple[Tensor, Tensor]:
    """Without VNNI a CPU adds pairs of products in 16 bits, which saturates unless one side keeps to 7."""
    scale_O1 = weight_OI.abs().amax(1, keepdim=True).clamp_(min=1e-12) / 63
    return (weight_OI / scale_O1).round_().to(torch.int8), scale_O1


def to_uint8(x_TI: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scale and offset. The offset makes use of the whole range after GELU, which is hardly ever negative."""
    low_T1 = x_TI.amin(1, keepdim=True).float()
    scale_T1 = (x_TI.amax(1, keepdim=True) - low_T1).clamp_(min=1e-6) / 255
    codes_TI = (x_TI * (1 / scale_T1)).add_(0.5 - low_T1 / scale_T1)
    return codes_TI.to(torch.uint8), scale_T1, low_T1


def to_fp8(x_TI: Tensor) -> tuple[Tensor, Tensor]:
    scale_T1 = x_TI.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (x_TI / scale_T1).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale_T1


class Int8Linear(nn.Module):
    def __init__(self, weight_OI: Tensor) -> None:
        super().__init__()
        codes_OI, scale_O1 = to_int7(weight_OI)
        self.packed = torch.ops.onednn.qlinear_prepack(codes_OI, None)
        self.scale_O, self.zero_O = scale_O1[:, 0], torch.zeros(len(codes_OI), dtype=torch.int64)
        self.sum_O = codes_OI.float().sum(1) * self.scale_O

    def forward(self, x_TI: Tensor) -> Tensor:
        codes_TI, scale_T1, low_T1 = to_uint8(x_TI)
        y_TO: Tensor = torch.ops.onednn.qlinear_pointwise(
            codes_TI, 1.0, 0, self.packed, self.scale_O, self.zero_O, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return y_TO.mul_(scale_T1).addcmul_(low_T1, self.sum_O)


class Fp8Linear(nn.Module):
    def __init__(self, weight_OI: Tensor) -> None:
        super().__init__()
        self.codes_OI, self.scale_O1 = to_fp8(weight_OI)

    def forward(self, x_TI: Tensor) -> Tensor:
        codes_TI, scale_T1 = to_fp8(x_TI)
        return torch._scaled_mm(codes_TI, self.codes_OI.T, scale_T1, self.scale_O1.T, out_dtype=torch.bfloat16)


class Bf16Linear(nn.Module):
    def __init__(self, weight_OI: Tensor) -> None:
        super().__init__()
        self.weight_OI = weight_OI.bfloat16()

    def forward(self, x_TI: Tensor) -> Tensor:
        return F.linear(x_TI.bfloat16(), self.weight_OI)


KERNELS: dict[Precision, Callable[[Tensor], nn.Module]] = {"int8": Int8Linear, "fp8": Fp8Linear, "bf16": Bf16Linear}


class Emulated(nn.Module):
    """The plain twin of each of the kernels. A version is checked where it is trained, and may run anywhere."""

    def __init__(self, weight_OI: Tensor, precision: Precision) -> None:
        super().__init__()
        self.precision = precision
        self.weight_OI = torch.mul(*to_int7(weight_OI)) if precision == "int8" else self._rounded(weight_OI)

    def forward(self, x_TI: Tensor) -> Tensor:
        return F.linear(self._rounded(x_TI.float()), self.weight_OI).bfloat16().float()

    def _rounded(self, x_TI: Tensor) -> Tensor:
        if self.precision == "int8":
            codes_TI, scale_T1, low_T1 = to_uint8(x_TI)
            return codes_TI * scale_T1 + low_T1
        if self.precision == "fp8":
            codes_TI, scale_T1 = to_fp8(x_TI)
            return codes_TI.float() * scale_T1
        return x_TI.bfloat16().float()

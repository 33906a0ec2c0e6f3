"""Linear layers in fewer bits. Each token has its own scale, so its neighbours in a batch cannot change its result."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.manifest import Precision

FP8_MAX = 448.0


class Quantized(NamedTuple):
    """A value is `code * scale + low`. After GELU hardly any is negative, and the offset keeps all 8 bits in use."""

    codes_TI: Tensor
    scale_T1: Tensor
    low_T1: Tensor


def to_int7(weight_OI: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, still as floats, and scales.

    Without VNNI a CPU adds pairs of products in 16 bits, which saturates unless one side keeps to 7.
    """
    scale_O1 = weight_OI.abs().amax(1, keepdim=True).clamp_(min=1e-12) / 63
    return (weight_OI / scale_O1).round_(), scale_O1


def to_uint8(x_TI: Tensor) -> Quantized:
    """In one pass on a CPU, by the kernel for embedding tables. It ends each row with its scale and offset."""
    rows = torch.ops.quantized.embedding_bag_byte_prepack(x_TI.float())
    ends_T2 = rows[:, -8:].view(torch.float32)
    return Quantized(rows[:, :-8], ends_T2[:, :1], ends_T2[:, 1:])


def to_fp8(x_TI: Tensor) -> tuple[Tensor, Tensor]:
    scale_T1 = x_TI.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (x_TI / scale_T1).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale_T1


class Int8Linear(nn.Module):
    def __init__(self, weight_OI: Tensor) -> None:
        super().__init__()
        codes_OI, scale_O1 = to_int7(weight_OI)
        self.packed = torch.ops.onednn.qlinear_prepack(codes_OI.to(torch.int8), None)
        self.scale_O, self.zero_O = scale_O1[:, 0], torch.zeros(len(codes_OI), dtype=torch.int64)
        self.sum_O = codes_OI.sum(1) * self.scale_O

    def forward(self, x_TI: Tensor) -> Tensor:
        return self.multiply(*to_uint8(x_TI))

    def multiply(self, codes_TI: Tensor, scale_T1: Tensor, low_T1: Tensor) -> Tensor:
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
            low_T1, high_T1 = x_TI.aminmax(dim=1, keepdim=True)
            scale_T1 = (high_T1 - low_T1).clamp(min=1e-8) / 255
            return ((x_TI - low_T1) / scale_T1).round() * scale_T1 + low_T1
        if self.precision == "fp8":
            codes_TI, scale_T1 = to_fp8(x_TI)
            return codes_TI.float() * scale_T1
        return x_TI.bfloat16().float()

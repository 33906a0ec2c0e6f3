"""The device, and the precisions that it is good at."""

import torch

from longhist.model.manifest import Manifest, ModelError, Precision

MIN_WIDTH = 256
"""In a narrower model, converting the numbers costs more than multiplying them."""


def find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.startswith("cuda") and not torch.cuda.is_available():
        need = f"The driver must support CUDA {torch.version.cuda}." if torch.version.cuda else "It is a CPU build."
        raise ModelError(f'The device is "{name}", but torch {torch.__version__} finds no CUDA GPU here. {need}')
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def training_dtype(manifest: Manifest, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bf16(device) and manifest.size.width >= MIN_WIDTH else torch.float32


def precisions_for(manifest: Manifest, device: torch.device) -> list[Precision]:
    """Those that suit both the weights and the hardware, fastest first."""
    on_gpu, wide = device.type == "cuda", manifest.size.width >= MIN_WIDTH
    suits: dict[Precision, bool] = {
        "int8": wide and not on_gpu and torch.backends.cpu.get_cpu_capability().startswith("AVX"),
        "fp8": wide and on_gpu and torch.cuda.get_device_capability(device) >= (9, 0),
        "bf16": wide and has_bf16(device),
    }
    return [*(name for name, suited in suits.items() if suited and name in manifest.precisions), "fp32"]

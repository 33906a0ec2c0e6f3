"""Makes a CPU build of torch generate the code that it would for a GPU. None of it can be undone in a process."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config as inductor
from torch._inductor.runtime import triton_helpers
from torch._subclasses import FakeTensorMode
from torch.utils import cpp_extension
from triton.backends.compiler import GPUTarget

FAKE = FakeTensorMode(allow_non_fake_inputs=True)


@dataclass(frozen=True)
class Chip:
    capability: tuple[int, int]
    processors: int
    shared_bytes: int


def built_library(folder: Path) -> Path:
    """`absent_gpu.cpp`, for LD_PRELOAD."""
    headers, libraries = cpp_extension.include_paths()[0], cpp_extension.library_paths()[0]
    source, library = Path(__file__).with_suffix(".cpp"), folder / "absent_gpu.so"
    linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    subprocess.run(
        ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{headers}", source, *linked, "-o", library], check=True
    )
    return library


def pretend_to_have(chip: Chip) -> None:
    """Answers all that Inductor and Triton ask of a device. The process must have loaded `built_library`."""
    major, minor = chip.capability
    properties = SimpleNamespace(
        name="absent",
        gcnArchName="absent",
        major=major,
        minor=minor,
        multi_processor_count=chip.processors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=chip.shared_bytes,
    )
    answers = {
        (torch.cuda, CudaInterface, CudaInterface.Worker): {"get_device_properties": properties, "current_device": 0},
        (torch.cuda, CudaInterface): {"is_bf16_supported": True},
        (torch.cuda,): {"get_device_capability": chip.capability, "get_device_name": "absent"},
        (CudaInterface,): {"get_compute_capability": 10 * major + minor, "is_available": True},
        (torch.cuda.amp.common,): {"amp_definitely_not_available": False},
        (triton_helpers,): {"set_driver_to_gpu": None},
    }
    for owners, answered in answers.items():
        for owner in owners:
            for name, answer in answered.items():
                patch.object(owner, name, staticmethod(lambda *_, answer=answer, **__: answer)).start()
    torch.utils._triton.has_triton.cache_clear()
    target = GPUTarget("cuda", 10 * major + minor, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._functorch.config.enable_autograd_cache = inductor.fx_graph_cache = False
    # These trace or time their patterns on a real device.
    inductor.use_joint_graph_passes = inductor.pattern_matcher = inductor.shape_padding = False
    inductor.compile_threads = 1


def faked(tensor: Tensor) -> Tensor:
    with FAKE:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

"""Compiles the kernels of encoding, scoring and training for an H100 and an A100, with no GPU.

Inductor generates its real code from fake CUDA tensors, Triton compiles that for the chip, and cuobjdump reads what
each kernel uses. It fails on a register spill, on too much shared memory, on anything left to eager mode, and on a
second compilation for another shape of batch. It says nothing of results or of time.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from absent_gpu import Chip, built_library, faked, pretend_to_have
from torch import nn
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from triton.compiler import ASTSource

from longhist.model.fast import cuda
from longhist.model.fast.apply import apply_compiled_layers, apply_linear_layers
from longhist.model.fast.linear import KERNELS
from longhist.model.inputs.views import Tokens
from longhist.model.manifest import SIZES, Manifest
from longhist.model.network.encoder import Encoder

# sm_80 code also runs on the 24 GB cards, sm_86 and sm_89. So it is held to their shared memory, not an A100's 163 KB.
CHIPS = {"sm_90": Chip((9, 0), 132, 227 * 1024), "sm_80": Chip((8, 0), 108, 99 * 1024)}
# Scoring runs the same kernels as encoding. Sizes below 256 channels have only fp32.
CASES = [
    ("paper", "fp8", "encode"),
    ("paper", "bf16", "encode"),
    ("paper", "fp32", "encode"),
    ("paper", "bf16", "train"),
    ("paper", "bf16", "validate"),
    ("paper", "fp32", "train"),
    ("medium", "bf16", "train"),
    ("small", "fp32", "encode"),
    ("small", "fp32", "train"),
]
EAGER_CALL = re.compile(r"^ +(?:buf\d+ = )?(?:torch\.ops\.)?(aten\.[\w.]+)\(", re.MULTILINE)
"""An operator that Inductor did not lower. Matrix products, which it hands to cuBLAS, are written otherwise."""


class Launched(BaseException):
    """The compiled code was called, which is as far as it can go here."""


def tokens_of(users: int, length: int) -> Tokens:
    position = np.arange(users * length)
    return Tokens(*[position] * 4, position // length * length, position >= 0, position[length - 1 :: length])


def generated_code(size: str, precision: str, work: str) -> list[str]:
    """What Inductor writes for a layer, forward and backward, as batches of many shapes go through it."""
    manifest = Manifest(surfaces={"feed": "ads"}, target_surface="feed", lag=timedelta(2), size=SIZES[size])
    offline, runtime, is_frozen = Encoder(manifest, 2), Encoder(manifest, 2, 100), work == "encode"
    for encoder in (offline, runtime):
        apply_compiled_layers(encoder, torch.float32 if precision == "fp32" else torch.bfloat16, frozen=is_frozen)
        if is_frozen and precision != "fp32":
            apply_linear_layers(encoder, KERNELS[precision])
        for module in encoder.blocks.modules():
            vars(module).update({name: faked(value) for name, value in vars(module).items() if torch.is_tensor(value)})
            for name, weight in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(faked(weight), requires_grad=not is_frozen))

    def launch(_: object) -> None:
        raise Launched

    def keep_code(graph: GraphLowering) -> SimpleNamespace:
        code.append(graph.codegen()[0].value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "absent", "", []
        return SimpleNamespace(call=launch, key="absent", __file__="")

    code: list[str] = []
    mode = torch.inference_mode() if is_frozen else torch.set_grad_enabled(work == "train")
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=not is_frozen and precision == "bf16")
    # A full batch, a batch of short histories, a lone user; then a batch of requests to score, and a lone request.
    batches = [(offline, 8, 8192), (offline, 3000, 18), (offline, 1, 3), (runtime, 64, 101), (runtime, 1, 101)]
    with patch.object(GraphLowering, "compile_to_module", keep_code), mode, autocast:
        for encoder, users, length in batches:
            plan = encoder.planner(encoder, tokens_of(users, length))
            for block, (_, attend) in zip(encoder.blocks, plan.layers, strict=True):
                tensors = {name: faked(value) for name, value in vars(attend).items() if torch.is_tensor(value)}
                x_KD = faked(torch.empty(len(attend.position_K), manifest.size.width, device="meta"))
                with suppress(Launched):
                    cuda.run_compiled(block, x_KD.requires_grad_(work == "train"), replace(attend, **tensors))
    torch.compiler.reset()
    return code


@dataclass(frozen=True)
class Usage:
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


def usages(code: str) -> Iterator[Usage]:
    """Of each kernel in the code, as it is first launched."""
    for name, source in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", code, re.DOTALL):
        kernel = getattr(PyCodeCache.load(source), name)
        config = kernel.configs[0]
        meta = kernel._create_compile_meta(config)
        ast = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
        binary = triton.compile(ast, options=kernel._create_compile_options(config, meta))
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.asm["cubin"])
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
        yield Usage(name, registers, stack, binary.metadata.shared)


def faults_of(chip: str, size: str, precision: str, work: str) -> list[str]:
    code, passes = generated_code(size, precision, work), 2 if work == "train" else 1
    used = [usage for graph in code for usage in usages(graph)]
    attention = [usage for usage in used if usage.kernel.startswith("triton_tem") and "flex" in usage.kernel]
    case = f"{chip} {size} {precision} {work}"
    described = ", then ".join(f"{each.registers} registers and {each.shared_bytes // 1024} KB" for each in attention)
    print(f"{case}: {len(used)} kernels. Attention takes {described}", flush=True)

    faults = [f"{name} is left to eager mode" for name in set(re.findall(EAGER_CALL, "\n".join(code)))]
    for usage in used:
        if usage.spilled_bytes:
            faults.append(f"{usage.kernel} spills {usage.spilled_bytes} bytes a thread")
        if usage.shared_bytes > CHIPS[chip].shared_bytes:
            faults.append(f"{usage.kernel} needs {usage.shared_bytes} bytes of shared memory")
    if len(attention) < passes:
        faults.append("attention is not fused")
    if len(code) > passes:
        faults.append(f"other shapes of batch compile it again, {len(code) // passes} times in all")
    return [f"{case}: {fault}" for fault in faults]


def check(chip: str) -> None:
    del os.environ["LD_PRELOAD"]  # the assembler has no use for torch
    pretend_to_have(CHIPS[chip])
    cases = [case for case in CASES if "fp8" not in case or CHIPS[chip].capability >= (9, 0)]
    sys.exit("\n".join(fault for case in cases for fault in faults_of(chip, *case)) or None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=CHIPS, help=argparse.SUPPRESS)
    if chip := parser.parse_args().chip:
        check(chip)
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"LD_PRELOAD": str(built_library(Path(folder)))}
        checks = [subprocess.Popen([sys.executable, __file__, "--chip", chip], env=environment) for chip in CHIPS]
        sys.exit(max(abs(each.wait()) for each in checks))


if __name__ == "__main__":
    main()

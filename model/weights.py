"""A model's weights on disk: one safetensors file for each part, so that each user of the model reads only its own."""

import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from torch.overrides import TorchFunctionMode

from longhist.model import format_1
from longhist.model.counters.population import Population
from longhist.model.manifest import FORMAT_VERSION, Manifest, ModelError
from longhist.model.network import Model

POPULATION = "population"
FOR_ENCODING = ("embeddings", POPULATION, "offline")
FOR_SCORING = ("embeddings", POPULATION, "runtime", "towers", "head")


class _Uninitialised(TorchFunctionMode):
    """Skips filling tensors in place, so their pages are never touched.

    Building on the meta device would do the same, but imports the compiler, which takes a second.
    """

    def __torch_function__(
        self, function: Any, _types: object, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        if function.__name__ in ("normal_", "uniform_", "kaiming_uniform_", "mul_"):
            return arguments[0] if arguments else (keywords or {})["tensor"]
        return function(*arguments, **keywords or {})


def file_name(part: str) -> str:
    return f"{part}.safetensors"


def save(model: Model, manifest: Manifest, folder: Path, **more: nn.Module) -> Manifest:
    """Write a version's folder, the manifest last."""
    folder.mkdir(parents=True, exist_ok=True)
    modules = dict(model.named_children()) | more
    for part, module in modules.items():
        save_file(module.state_dict(), folder / file_name(part))
    model.population.write(folder / file_name(POPULATION))
    files = [folder / file_name(part) for part in (*modules, POPULATION)]
    for file in files:
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
    checksums = {file.name: checksum(file) for file in files}
    manifest = replace(manifest, checksums=checksums, format_version=FORMAT_VERSION)
    manifest.write(folder)
    return manifest


def load(folder: Path, device: torch.device, parts: Collection[str] = (*FOR_ENCODING, *FOR_SCORING)) -> Model:
    """A model for inference. Parts that are not asked for take no memory, and cannot be run."""
    with _Uninitialised():
        model = Model(Manifest.read(folder))
    model.to("meta")
    for part, module in model.named_children():
        if part in parts:
            load_part(module, part, folder, model.manifest, device)
    if model.manifest.width > model.manifest.size.output_width:
        verify(folder / file_name(POPULATION), model.manifest)
        model.population = Population.read(folder / file_name(POPULATION))
    return model.requires_grad_(False).eval()


def load_part(module: nn.Module, part: str, folder: Path, manifest: Manifest, device: torch.device) -> None:
    file = folder / file_name(part)
    verify(file, manifest)
    try:
        tensors = load_file(file, str(device))
        if manifest.format_version == 1:
            tensors = format_1.converted(tensors, module, device)
        module.load_state_dict(tensors, assign=True)
    except (RuntimeError, SafetensorError) as error:
        raise ModelError(f"{file} does not fit the manifest beside it: {error}") from None


def verify(file: Path, manifest: Manifest) -> None:
    if not file.is_file():
        raise ModelError(f"{file} is missing from model version {manifest.model_version}.")
    if checksum(file) != manifest.checksums.get(file.name):
        raise ModelError(f"{file} is damaged: its checksum is not the one in the manifest. Restore it from a copy.")


def checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc

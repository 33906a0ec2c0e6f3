"""A model's weights on disk: one safetensors file for each part, so that each user of the model reads only its own."""

import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from longhist.model.manifest import Manifest, ModelError
from longhist.model.network import Model

FOR_ENCODING = ("embeddings", "offline")
FOR_SCORING = ("embeddings", "runtime", "towers")


def file_name(part: str) -> str:
    return f"{part}.safetensors"


def save(model: nn.Module, manifest: Manifest, folder: Path) -> Manifest:
    """Write a version's folder, the manifest last."""
    folder.mkdir(parents=True, exist_ok=True)
    checksums = {}
    for part, module in model.named_children():
        file = folder / file_name(part)
        save_file(module.state_dict(), file)
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
        checksums[file.name] = checksum(file)
    manifest = replace(manifest, checksums=checksums)
    manifest.write(folder)
    return manifest


def load(folder: Path, device: torch.device, parts: Collection[str] = (*FOR_ENCODING, *FOR_SCORING)) -> Model:
    """A model for inference. Parts that are not asked for take no memory, and cannot be run."""
    with torch.device("meta"):
        model = Model(Manifest.read(folder))
    for part, module in model.named_children():
        if part in parts:
            load_part(module, part, folder, model.manifest, device)
    return model.requires_grad_(False).eval()


def load_part(module: nn.Module, part: str, folder: Path, manifest: Manifest, device: torch.device) -> None:
    file = folder / file_name(part)
    verify(file, manifest)
    try:
        module.load_state_dict(load_file(file, str(device)), assign=True)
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

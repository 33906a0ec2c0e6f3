"""All that a killed training needs to go on to the same result, in one safetensors file."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from longhist.model.manifest import ModelError


@dataclass
class Progress:
    stage: str
    epoch: int = 0
    step: int = 0  # within the epoch
    tokens: int = 0  # within the stage, over all processes
    losses: dict[str, float] = field(default_factory=dict)  # moving averages
    best: dict[str, Any] | None = None  # the validation of the best epoch so far
    best_epoch: int = 0


@dataclass
class Checkpoint:
    file: Path
    on_saved: Callable[[Path], object] = lambda _: None
    seconds_apart: float = 60
    _due: float = field(default=0, init=False)

    def progress(self) -> Progress | None:
        if not self.file.exists():
            return None
        try:
            with safe_open(self.file, "pt") as saved:
                return Progress(**json.loads(saved.metadata()["progress"]))
        except SafetensorError as error:
            raise ModelError(f"{self.file} is damaged ({error}). Delete its folder to train from the start.") from None

    def save_if_due(
        self, parts: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress, first: Callable[[], object]
    ) -> None:
        """`first` brings the progress up to date."""
        started = time.monotonic()
        self._due = self._due or started + self.seconds_apart
        if started < self._due:
            return
        first()
        tensors = {f"weights.{name}": tensor for name, tensor in parts.state_dict().items()}
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{number}.{name}": tensor for name, tensor in state.items()}
        partial = self.file.with_suffix(f".{os.getpid()}.tmp")
        partial.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, partial, {"progress": json.dumps(asdict(progress))})
        partial.replace(self.file)
        self.on_saved(self.file)
        # At the paper's size the file is 4 GB: saving must stay a small part of the time.
        self._due = time.monotonic() + (
            self.seconds_apart and max(self.seconds_apart, 20 * (time.monotonic() - started))
        )

    def restore(self, parts: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        weights, state = {}, dict[int, dict[str, torch.Tensor]]()
        for key, tensor in load_file(self.file).items():
            kind, name = key.split(".", 1)
            if kind == "weights":
                weights[name] = tensor
            else:
                number, name = name.split(".")
                state.setdefault(int(number), {})[name] = tensor
        parts.load_state_dict(weights)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

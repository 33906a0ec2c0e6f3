"""One optimiser step, in one process or in several under torchrun."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from longhist.model.fast.apply import tune_for_training
from longhist.model.fast.precision import training_dtype
from longhist.model.manifest import Manifest, ModelError
from longhist.model.network.encoder import Encoder
from longhist.model.training.batches import Batch
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe

SALIENCE_DAMPING = 0.1


class Stepper:
    def __init__(self, objective: nn.Module, manifest: Manifest, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._device, self.dtype = recipe, device, training_dtype(manifest, device)
        for module in objective.modules():
            if isinstance(module, Encoder):
                tune_for_training(module, self.dtype)
        groups = dict[tuple[float, float], list[nn.Parameter]]()
        for name, weight in objective.named_parameters():
            pace, damping = _pace_and_damping(name, recipe, isinstance(objective, Pretraining))
            if weight.requires_grad_(pace > 0 and weight.numel() > 0).requires_grad:
                # Losses are means, so the gradient of one event falls with the size of its batch.
                groups.setdefault((pace, 1e-8 + damping / recipe.batch_tokens), []).append(weight)
        self._weights = [weight for group in groups.values() for weight in group]
        settings = [{"params": group, "pace": pace, "eps": eps} for (pace, eps), group in groups.items()]
        self.optimizer = torch.optim.Adam(settings, fused=True)
        self._losses: nn.Module = _Losses(objective, min(self._weights, key=Tensor.numel))
        if dist.is_initialized():  # a batch may lack a surface, and so leave its heads unused
            self._losses = DistributedDataParallel(self._losses, find_unused_parameters=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32)

    def step(self, batch: Batch | None, rate: float, rng: np.random.Generator) -> tuple[int, dict[str, float]]:
        """The tokens that all processes learned from, which is 0 at the end of an epoch, and this one's losses."""
        self.optimizer.zero_grad()
        with self.autocast():
            total, losses = self._losses(batch, rng)
        # Losses are means, and a long history may overfill its batch: its events count as much as anyone's.
        (total * (batch.tokens if batch else 0) / self._recipe.batch_tokens).backward()
        totals = torch.tensor([batch.tokens if batch else 0, bool(losses), total.item()], device=self._device)
        if dist.is_initialized():
            dist.all_reduce(totals)
        tokens, learners, loss = totals.tolist()
        if learners:
            if not math.isfinite(loss + nn.utils.clip_grad_norm_(self._weights, 1.0).item()):
                raise ModelError("The loss is no longer finite, so no version was saved. Lower model.learning_rate.")
            for group in self.optimizer.param_groups:
                group["lr"] = group["pace"] * rate
            self.optimizer.step()
        return int(tokens), losses


class _Losses(nn.Module):
    """An objective whose total always has a gradient: a process with nothing to learn must still join the others."""

    def __init__(self, objective: nn.Module, any_weight: nn.Parameter) -> None:
        super().__init__()
        self.objective, self.any_weight = objective, any_weight

    def forward(self, batch: Batch | None, rng: np.random.Generator) -> tuple[Tensor, dict[str, float]]:
        losses: dict[str, Tensor] = self.objective(batch, rng) if batch else {}
        return sum(losses.values(), 0 * self.any_weight.sum()), {name: loss.item() for name, loss in losses.items()}


def _pace_and_damping(name: str, recipe: Recipe, is_pretraining: bool) -> tuple[float, float]:
    if name.endswith(("embeddings.ids", "embeddings.terms")):
        is_frozen = recipe.freeze_tables and recipe.finetune_epochs > 1
        pace = recipe.term_pace if name.endswith("terms") else 1
        return pace if is_pretraining else float(not is_frozen), recipe.table_damping
    if name.endswith("embeddings.salience"):  # what foretells a click is not what foretells the next event
        return 0 if is_pretraining else 2 * recipe.readout_pace, SALIENCE_DAMPING
    if name.startswith("model.head.") or name.endswith(("interests.surfaces", "interests.log_prior", "factor_weight")):
        return recipe.readout_pace, 0
    return 1 if is_pretraining else recipe.finetune_pace, 0

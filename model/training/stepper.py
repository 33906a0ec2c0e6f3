"""One optimiser step, in one process or in several under torchrun."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from longhist.model.fast.apply import apply_recomputation, tune_for_training
from longhist.model.fast.precision import training_dtype
from longhist.model.manifest import Manifest, ModelError
from longhist.model.network.encoder import Encoder
from longhist.model.training.batches import Batch, Objective
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe
from longhist.model.transfer import Download, upload

log = logging.getLogger(__name__)

SALIENCE_DAMPING = 0.1


@dataclass(frozen=True)
class Prepared:
    tokens: int
    examples: object | None


@dataclass(frozen=True)
class Losses:
    """A step's, on their way from the device, with the gradient's norm after them."""

    names: list[str]
    values: Download

    def result(self) -> dict[str, float]:
        """Call it before the step's weights are saved."""
        values = self.values.result()
        if not np.isfinite(values).all():
            raise ModelError("The loss is no longer finite, so no version was saved. Lower model.learning_rate.")
        return dict(zip(self.names, values[:-1].tolist(), strict=True))


class Stepper:
    def __init__(self, objective: Objective, manifest: Manifest, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._device, self.dtype = recipe, device, training_dtype(manifest, device)
        self._objective, self._recomputes = objective, False
        self._encoders = [module for module in objective.modules() if isinstance(module, Encoder)]
        for encoder in self._encoders:
            tune_for_training(encoder, self.dtype)
        groups = dict[tuple[float, float], list[nn.Parameter]]()
        for name, weight in objective.named_parameters():
            pace, damping = _pace_and_damping(name, recipe, isinstance(objective, Pretraining))
            if weight.requires_grad_(pace > 0 and weight.numel() > 0).requires_grad:
                # Losses are means, so the gradient of one event falls with the size of its batch.
                groups.setdefault((pace, 1e-8 + damping / recipe.batch_tokens), []).append(weight)
        self._weights = [weight for group in groups.values() for weight in group]
        settings = [{"params": group, "pace": pace, "eps": eps} for (pace, eps), group in groups.items()]
        self.optimizer = torch.optim.Adam(settings, fused=True)
        self._averaging: nn.Module | None = None
        if dist.is_initialized():  # a batch may lack a surface, and so leave its heads unused
            zero_loss = _ZeroLoss(objective, min(self._weights, key=Tensor.numel))
            self._averaging = DistributedDataParallel(zero_loss, find_unused_parameters=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32)

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Prepared:
        """Any thread may call it, at any time before the batch's step."""
        return Prepared(batch.tokens, self._objective.prepare(batch, rng))

    def step(self, batch: Prepared | None, rate: float) -> tuple[int, Losses]:
        """The tokens that all processes learned from, which is 0 at the end of an epoch, and this one's losses.

        A process that is alone never waits for its device here. Several do, once, to agree on what they have learned.
        """
        losses = self._backward_within_memory(batch)
        tokens, learners = batch.tokens if batch else 0, int(bool(losses))
        if self._averaging:
            self._averaging().backward()
            dist.all_reduce(totals := upload([tokens, learners], self._device))
            tokens, learners = totals.tolist()
        norm = torch.zeros((), device=self._device)
        if learners:
            norm = nn.utils.clip_grad_norm_(self._weights, 1.0)
            for group in self.optimizer.param_groups:
                group["lr"] = group["pace"] * rate
            self.optimizer.step()
        return tokens, Losses(list(losses), Download(torch.stack([*losses.values(), norm])))

    def _backward_within_memory(self, batch: Prepared | None) -> dict[str, Tensor]:
        """A batch that does not fit is run again whole, with recomputation. Halves would have other negatives."""
        buffers = [(buffer, buffer.clone()) for buffer in self._objective.buffers()]
        while True:
            try:
                return self._backward(batch)
            except torch.OutOfMemoryError:
                if self._recomputes:
                    raise ModelError(
                        f"The GPU has too little free memory for batches of {self._recipe.batch_tokens:,} tokens, "
                        "even with activations recomputed. Lower model.batch_tokens."
                    ) from None
            log.warning("Out of GPU memory. Activations are now recomputed, which is slower and gives the same model.")
            self._recomputes = True
            for encoder in self._encoders:
                apply_recomputation(encoder)
            for buffer, before in buffers:
                buffer.copy_(before)

    def _backward(self, batch: Prepared | None) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        with self.autocast():
            losses: dict[str, Tensor] = self._objective(batch.examples) if batch and batch.examples else {}
        if batch and losses:
            # Losses are means, and a long history may overfill its batch: its events count as much as anyone's.
            (torch.stack(list(losses.values())).sum() * batch.tokens / self._recipe.batch_tokens).backward()
        return {name: loss.detach() for name, loss in losses.items()}


class _ZeroLoss(nn.Module):
    """A backward pass from it adds nothing, and has DistributedDataParallel average the gradients that are there.

    So processes communicate only after their real passes. One may run its own twice, or have none, and keep in step.
    """

    def __init__(self, objective: nn.Module, any_weight: nn.Parameter) -> None:
        super().__init__()
        self.objective, self.any_weight = objective, any_weight

    def forward(self) -> Tensor:
        return 0 * self.any_weight.sum()


def _pace_and_damping(name: str, recipe: Recipe, is_pretraining: bool) -> tuple[float, float]:
    if name.endswith(("embeddings.ids", "embeddings.terms")):
        is_frozen = recipe.freeze_tables and recipe.finetune_epochs > 1
        pace = recipe.term_pace if name.endswith("terms") else 1
        return pace if is_pretraining else float(not is_frozen), recipe.table_damping
    if name.endswith("embeddings.salience"):  # what foretells a click is not what foretells the next event
        return 0 if is_pretraining else 2 * recipe.readout_pace, SALIENCE_DAMPING
    if name.startswith("model.head.counters."):  # it was fitted first
        return 0, 0
    if name.startswith("model.head.") or name.endswith(("interests.surfaces", "interests.log_prior", "factor_weight")):
        return recipe.readout_pace, 0
    return 1 if is_pretraining else recipe.finetune_pace, 0

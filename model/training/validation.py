"""The loss on users whom training leaves out, and the calibration that it is measured under."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from longhist.model.training.batches import Batch
from longhist.model.training.finetuning import Finetuning
from longhist.model.workers import in_parallel, workers_for

PRIOR_PRECISION = 100.0
"""The scale and the offset are drawn towards 1 and 0 as by a prior with a deviation of 0.1."""


@dataclass(frozen=True)
class Fit:
    loss: float
    constant_loss: float
    examples: int
    scale: float
    offset: float


def validate(objective: Finetuning, batches: Iterable[Batch]) -> Fit | None:
    """None if the users have too little in them to judge by."""
    objective.eval()
    with torch.no_grad():
        rng = np.random.default_rng(0)
        # One worker at most, since the batches share a generator.
        workers = min(workers_for(objective.model.towers.stand_in.device), 1)
        prepared = in_parallel(lambda batch: objective.prepare(batch, rng), batches, workers)
        found = [objective.choices(examples) for examples in prepared if examples]
    objective.train()
    if not found:
        return None
    logits_VN = torch.cat([choices.logits_VN for choices in found]).cpu()
    chosen_V = torch.cat([choices.chosen_V for choices in found]).cpu()
    if objective.manifest.predicts_clicks:
        constant = torch.special.entr(chosen_V.bincount(minlength=2) / len(chosen_V)).sum().item()
        offset_N = torch.tensor([0.0, 1.0])
    else:  # negatives are drawn by popularity, so equal logits rank by popularity
        constant, offset_N = float(np.log(logits_VN.shape[1])), torch.zeros(logits_VN.shape[1])
    if not constant:
        return None
    scale, offset = _platt_scaling(logits_VN, offset_N, chosen_V)
    loss = F.cross_entropy(scale * logits_VN + offset * offset_N, chosen_V).item()
    return Fit(loss, constant, len(chosen_V), scale, offset)


def _platt_scaling(logits_VN: Tensor, offset_N: Tensor, chosen_V: Tensor) -> list[float]:
    change = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy((1 + change[0]) * logits_VN + change[1] * offset_N, chosen_V)
        value = value + PRIOR_PRECISION / 2 * change.square().sum() / len(chosen_V)
        value.backward()
        return value

    optimizer.step(loss)
    return [1 + change[0].item(), change[1].item()]

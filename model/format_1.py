"""Weights of format 1, as those of today's network that compute the same function."""

import math

import torch
from torch import Tensor, nn

from longhist.model.inputs.views import UNCLICKED
from longhist.model.network.embeddings import Embeddings
from longhist.model.network.interests import Interests
from longhist.model.network.towers import Towers

PRIOR_EVENTS = 20


def converted(tensors: dict[str, Tensor], part: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """Its outputs ended in the mean of the items engaged with: one interest, whose query weighs them all alike."""
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("uses.")}
    for path, module in part.named_modules():
        if isinstance(module, Interests):
            fixed = {name: torch.zeros(weight.shape, device=device) for name, weight in module.named_parameters()}
            fixed["surfaces"][:, UNCLICKED] = -100
            fixed["log_prior"] += math.log(PRIOR_EVENTS)
            tensors |= {f"{path}.{name}": tensor for name, tensor in fixed.items()}
        elif isinstance(module, Embeddings):
            tensors[f"{path}.salience".lstrip(".")] = torch.zeros(len(module.terms), 1, device=device)
        elif isinstance(module, Towers):
            tensors["calibration"] = torch.tensor([1.0, 0.0], device=device)
    return tensors

"""Whether a compiled layer computes what its source says, on this device and with this compiler."""

from collections.abc import Callable

import torch
from torch import Tensor

from longhist.model.manifest import ModelError
from longhist.model.network.encoder import Attend, Block

MAX_ERROR = 0.15
"""Relative. Fusing moves the roundings, which in fp8 makes a few percent. A wrong kernel makes about 1."""


class KernelError(ModelError):
    """A fast path cannot be used here."""


def check_layer(
    block: Block,
    x_KD: Tensor,
    queries: Tensor,
    keys: int,
    compiled: Callable[[Tensor], tuple[Tensor, Tensor]],
    attend: Attend,
) -> None:
    """Compares each token's attention and update, and in training every gradient. Rows past `keys` are padding."""
    x_KD = x_KD.detach().requires_grad_(x_KD.requires_grad)
    weights = {name: weight for name, weight in block.named_parameters() if weight.requires_grad}
    inputs = weights | ({"the input": x_KD} if x_KD.requires_grad else {})

    def uncompiled(x_KD: Tensor) -> tuple[Tensor, Tensor]:
        attended_QHC = attend(*block.project(x_KD[:keys], queries))
        return block.mix(x_KD[queries], attended_QHC), attended_QHC

    def results(layer: Callable[[Tensor], tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        x_QD, attended_QHC = (result[: len(queries)] for result in layer(x_KD))
        update_QD = x_QD - x_KD[queries]
        found = {"attention": attended_QHC.flatten(1), "output": update_QD}
        if update_QD.requires_grad:
            direction_QD = torch.empty_like(update_QD).normal_(generator=torch.Generator(x_KD.device).manual_seed(0))
            gradients = torch.autograd.grad(update_QD, list(inputs.values()), direction_QD)
            found |= {f"gradient of {name}": each.reshape(1, -1) for name, each in zip(inputs, gradients, strict=True)}
        return {name: rows.detach().float() for name, rows in found.items()}

    # These hooks hide the check from those of any recomputation around it.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        fast, plain = results(compiled), results(uncompiled)
    for name, rows in plain.items():
        if not ((fast[name] - rows).norm(dim=1) <= MAX_ERROR * rows.norm(dim=1)).all():
            raise KernelError(
                f"On {x_KD.device}, with torch {torch.__version__}, a compiled layer gets its {name} wrong. "
                "Use another version of torch, or the CPU."
            )

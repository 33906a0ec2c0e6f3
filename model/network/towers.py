"""Equation 5: a user's vector and a banner's, whose inner product is a logit."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.manifest import Manifest
from longhist.model.network.encoder import start_small

FACTOR_SCALE = 4.0


class Tower(nn.Module):
    """DCNv2 and then an MLP. The shortcut is a linear path beside them, which starts as pre-training's projection."""

    def __init__(self, width: int, out: int, shortcut: bool) -> None:
        super().__init__()
        self.crosses = nn.ModuleList(start_small(nn.Linear(width, width)) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * out), nn.GELU(), start_small(nn.Linear(4 * out, out)))
        self.direct = nn.Linear(width, out, bias=False) if shortcut else None
        nn.init.normal_(self.mlp.get_parameter("2.bias"), std=0.1)  # a constant, so that the other side can add a bias

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for cross in self.crosses:
            x = first * cross(x) + x
        return torch.add(self.mlp(x), 0 if self.direct is None else self.direct(first))

    @torch.no_grad()
    def start_as(self, projection: Tensor, mean_input: Tensor) -> None:
        """Centred, since retrieval keeps popularity in its means, and a click does not follow that."""
        if self.direct is not None:
            self.direct.weight.copy_(projection)
            self.mlp.get_parameter("2.bias").sub_(projection @ mean_input)


class Towers(nn.Module):
    calibration: Tensor
    """The scale and the offset of a logit, fitted on the validation users."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size, variant = manifest.size, manifest.variant
        self.stand_in = nn.Parameter(torch.zeros(size.output_width))
        """The offline output for a user with no history."""
        self.gate = nn.Parameter(torch.full((size.output_width,), 0.1)) if size.shortcuts else None
        """It starts nearly shut: a vector names its user, and would be learned by heart before it was understood."""
        encoders = variant.has_offline + variant.has_runtime
        self.user = Tower(size.output_width * encoders, size.tower_width, size.shortcuts)
        self.banner = Tower(size.input_width, size.tower_width, size.shortcuts)
        self.factor_weight = None if manifest.predicts_clicks else nn.Parameter(torch.ones(()))
        """A model with no counter head adds the factors' inner product to the towers'."""
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def of_users(self, offline_VO: Tensor | None, runtime_VO: Tensor | None) -> Tensor:
        if offline_VO is not None and self.gate is not None:
            offline_VO = self.gate * offline_VO
        users_VW: Tensor = self.user(torch.cat([part for part in (offline_VO, runtime_VO) if part is not None], 1))
        return users_VW

    def for_retrieval(self, vectors_VX: Tensor) -> tuple[Tensor, Tensor]:
        """What meets a banner tower's output, and what meets an item's factors."""
        assert self.factor_weight is not None
        outputs_VO, factors_VF = vectors_VX.tensor_split([len(self.stand_in)], 1)
        return self.of_users(outputs_VO, None).float(), FACTOR_SCALE * self.factor_weight * F.normalize(factors_VF)

    def calibrated(self, logits_B: Tensor) -> Tensor:
        return logits_B * self.calibration[0] + self.calibration[1]


def inner_products(views_VHX: Tensor, view_B: Tensor, banners_BX: Tensor) -> Tensor:
    """Of each banner with each of the H vectors of its view. One request's banners need no copies of those."""
    if len(views_VHX) == 1:
        return (banners_BX @ views_VHX[0].T).float()
    return (views_VHX.index_select(0, view_B) * banners_BX[:, None]).sum(2)

"""What counters and interests add to the towers' logit.

An inner product can tell that a user likes cereal, but not that they bought this very box four times. The head reads
the counters of each of a banner's keys with one small network, pools the results by kind of key, and weighs them
beside the user's totals and slopes. It knows no key by name, so it has nothing to learn by heart, and it serves a new
item as well as an old one.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.counters import features
from longhist.model.inputs.history import Ints
from longhist.model.inputs.keys import KINDS
from longhist.model.manifest import Size
from longhist.model.network.towers import inner_products
from longhist.model.transfer import upload

HIDDEN, POOLED = 48, 16


class Head(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.counters = CounterHead()
        self.likeness = nn.Parameter(torch.eye(size.input_width))
        self.interests = _Readout(2 * size.interests + 1, 32)

    def directions(self, items: Tensor) -> Tensor:
        """Of items or interests, where their likeness is measured."""
        return F.normalize(items @ self.likeness, dim=-1)

    def forward(
        self, counters: features.Features, view: Ints, interests_VHI: Tensor, directions_BI: Tensor, logits_B: Tensor
    ) -> Tensor:
        cosines_BH = inner_products(self.directions(interests_VHI), upload(view, logits_B.device), directions_BI)
        learned_BX = torch.cat([3 * cosines_BH.float(), logits_B[:, None]], 1)
        return torch.add(self.counters(counters, view), self.interests(learned_BX))


class CounterHead(nn.Module):
    """A logit from the counters alone. It reads nothing that the network learns, so it can be fitted before it."""

    def __init__(self) -> None:
        super().__init__()
        self.key = nn.Linear(features.PER_KEY, HIDDEN)
        self.kinds = nn.Parameter(0.3 * torch.randn(KINDS, HIDDEN))
        self.user = nn.Linear(features.PER_USER, HIDDEN, bias=False)
        self.pool = nn.Linear(HIDDEN, POOLED)
        self.out = _Readout(KINDS * POOLED + features.PER_USER + features.PER_BANNER, 64)

    def forward(self, counters: features.Features, view: Ints) -> Tensor:
        tensor = partial(upload, device=self.kinds.device)
        users_VU = tensor(counters.of_users)
        biases_VKH = self.user(users_VU)[:, None] + self.kinds
        biases_NH = F.embedding(tensor(counters.view * KINDS + counters.kind), biases_VKH.flatten(0, 1))
        read_NP = self.pool(F.gelu(self.key(tensor(counters.of_keys)) + biases_NH)).float()

        # A long title weighs as much as a short one.
        sizes = counters.bag_sizes
        starts, weights = tensor(sizes.cumsum() - sizes), tensor(1 / np.sqrt(sizes.clip(1), dtype=np.float32))
        pooled_BP = F.embedding_bag(tensor(counters.rows), read_NP, starts, mode="sum") * weights[:, None]

        inputs = [pooled_BP.view(-1, KINDS * POOLED), F.embedding(tensor(view), users_VU), tensor(counters.of_banners)]
        logits_B: Tensor = self.out(torch.cat(inputs, 1))
        return logits_B


class _Readout(nn.Module):
    """One number from each row: an MLP beside a linear path."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, 1))
        self.direct = nn.Linear(width, 1, bias=False)

    def forward(self, inputs_BX: Tensor) -> Tensor:
        return torch.add(self.mlp(inputs_BX), self.direct(inputs_BX))[:, 0].float()

"""What counters add to the towers' logit.

An inner product can tell that a user likes cereal, but not that they bought this very box four times. The head reads
the counters of each of a banner's keys with one small network, pools the results by kind of key, and weighs them
beside the user's totals, the banner's likeness to their interests, and the towers' logit. It knows no key by name, so
it has nothing to learn by heart, and it serves a new item as well as an old one.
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


class CounterHead(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.key = nn.Linear(features.PER_KEY, HIDDEN)
        self.kinds = nn.Parameter(0.3 * torch.randn(KINDS, HIDDEN))
        self.user = nn.Linear(features.PER_USER, HIDDEN, bias=False)
        self.pool = nn.Linear(HIDDEN, POOLED)
        self.likeness = nn.Parameter(torch.eye(size.input_width))
        width = KINDS * POOLED + features.PER_USER + features.PER_BANNER + 2 * size.interests + 1
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 1))
        self.direct = nn.Linear(width, 1, bias=False)

    def directions(self, items: Tensor) -> Tensor:
        """Of items or interests, where their likeness is measured."""
        return F.normalize(items @ self.likeness, dim=-1)

    def forward(
        self, counters: features.Features, view: Ints, interests_VHI: Tensor, directions_BI: Tensor, logits_B: Tensor
    ) -> Tensor:
        tensor = partial(upload, device=logits_B.device)
        users_VU, view_B = tensor(counters.of_users), tensor(view)
        biases_VKH = self.user(users_VU)[:, None] + self.kinds
        biases_NH = F.embedding(tensor(counters.view * KINDS + counters.kind), biases_VKH.flatten(0, 1))
        read_NP = self.pool(F.gelu(self.key(tensor(counters.of_keys)) + biases_NH)).float()

        # A long title weighs as much as a short one.
        sizes = counters.bag_sizes
        starts, weights = tensor(sizes.cumsum() - sizes), tensor(1 / np.sqrt(sizes.clip(1), dtype=np.float32))
        pooled_BP = F.embedding_bag(tensor(counters.rows), read_NP, starts, mode="sum") * weights[:, None]

        interests_VHI = self.directions(interests_VHI)
        cosines_BH = inner_products(interests_VHI, view_B, directions_BI).float()
        users_BU = F.embedding(view_B, users_VU)
        inputs_BX = torch.cat(
            [
                pooled_BP.view(-1, KINDS * POOLED),
                users_BU,
                tensor(counters.of_banners),
                3 * cosines_BH,
                logits_B[:, None],
            ],
            1,
        )
        return torch.add(self.mlp(inputs_BX), self.direct(inputs_BX))[:, 0].float()

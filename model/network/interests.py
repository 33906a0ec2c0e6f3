"""Attention pooling over a whole history, with learned queries and no bias towards recent events.

Under ALiBi a last state is about the last few events, however many layers made it. Each query here finds its own
kind of event anywhere in the history, such as three orders among a thousand page views. The cost is linear in the
tokens, and running totals serve every cutoff at once.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.inputs.views import CLICKED, UNCLICKED, Windows
from longhist.model.manifest import Manifest
from longhist.model.network.embeddings import Inputs
from longhist.model.transfer import upload

LOGIT_SCALE = 4.0
"""A rare kind of event needs a logit of about 6 to outweigh the rest, and a small log gives few steps to reach it."""
MAX_LOGIT = 10.0
PRIOR_EVENTS = 20
"""An interest starts out drawn towards zero as if by this many more events, so that a few of them say little."""


class Interests(nn.Module):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size = manifest.size
        self.queries = nn.Parameter(torch.randn(size.interests, size.width) * 0.1 / math.sqrt(size.width))
        self.values = nn.Parameter(torch.zeros(size.input_width, size.width))
        """What a token's state adds to its item."""
        self.log_prior = nn.Parameter(torch.full((size.interests,), math.log(PRIOR_EVENTS)))
        # The second query starts on the ads that were not clicked, and the others on the engagements.
        biases_RH = torch.zeros(CLICKED + 1, size.interests)
        biases_RH[UNCLICKED] = -1
        biases_RH[:, 1:2] = -1 - biases_RH[:, 1:2]
        self.surfaces = nn.Parameter(biases_RH.repeat(len(manifest.surfaces), 1, 1))
        """Each query's bias for each surface and role."""

    def forward(self, states_TD: Tensor, inputs: Inputs, windows: Windows) -> Tensor:
        tensor = partial(upload, device=states_TD.device)
        item_T = tensor(windows.items)
        states_TD = F.rms_norm(F.embedding(item_T, states_TD), states_TD.shape[1:], eps=1e-6)
        biases_TH = F.embedding((inputs.surface_T * (CLICKED + 1) + inputs.role_T)[item_T], self.surfaces.flatten(0, 1))
        assert inputs.salience_TH is not None
        logits_TH = LOGIT_SCALE * (biases_TH + F.embedding(item_T, inputs.salience_TH)) + F.linear(
            states_TD, self.queries
        )
        values_TI = F.embedding(item_T, inputs.items_TI) + F.linear(states_TD, self.values)

        # A last channel of ones makes the softmax's denominator beside its numerator.
        weighted_THI = logits_TH.clamp(max=MAX_LOGIT).exp()[:, :, None] * F.pad(values_TI, (0, 1), value=1)[:, None]
        # In fp32, the running total would carry the rounding of one user into the next.
        # A GPU scans the last axis in parallel, and any other with one thread for each channel.
        totals = F.pad(weighted_THI.flatten(1).T.contiguous().double().cumsum(1), (1, 0))
        sums = totals.index_select(1, tensor(windows.stop)) - totals.index_select(1, tensor(windows.start))
        sums_VHI = sums.T.float().unflatten(1, (len(self.queries), -1))
        return torch.flatten(sums_VHI[..., :-1] / (sums_VHI[..., -1:] + self.log_prior.exp()[:, None]), 1)

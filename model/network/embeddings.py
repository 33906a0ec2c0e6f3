"""Events as the encoders' input tokens."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.inputs.tokenizer import MAX_POSITION, Fields
from longhist.model.inputs.views import CLICKED, CONTEXT, NO_GAP, ORGANIC, UNCLICKED, Tokens
from longhist.model.manifest import Manifest
from longhist.model.transfer import upload


@dataclass(frozen=True)
class Embedded:
    surface_E: Tensor
    context_EI: Tensor
    item_EI: Tensor
    banner_EI: Tensor
    """The item, in its position."""
    salience_EH: Tensor | None


@dataclass(frozen=True)
class Inputs:
    tokens_TI: Tensor
    items_TI: Tensor
    """The item of each token's event."""
    surface_T: Tensor
    role_T: Tensor
    salience_TH: Tensor | None


class Embeddings(nn.Module):
    """Section 3.1. An organic event is one token. An ad is two: its context, and then its banner plus the action."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()

        def table(rows: int, std: float) -> nn.Parameter:
            return nn.Parameter(torch.empty(rows, manifest.size.input_width).normal_(std=std))

        self.ids = table(manifest.size.id_rows, 0.002)
        self.terms = table(manifest.size.feature_rows + manifest.size.word_rows, 0.3)
        self.text = table(manifest.text_width, 0.2)
        self.hours, self.positions, self.gaps = table(24, 0.02), table(MAX_POSITION, 0.02), table(NO_GAP + 1, 0.01)
        self.surfaces, self.roles = table(len(manifest.surfaces), 0.1), table(CLICKED + 1, 0.15)
        gains = torch.ones(CLICKED + 1, manifest.size.input_width)
        gains[UNCLICKED] = -0.3
        self.gains = nn.Parameter(gains) if manifest.size.shortcuts else None
        salience = torch.zeros(len(self.terms), manifest.size.interests)
        self.salience = nn.Parameter(salience) if manifest.size.interests else None
        """How much each word or feature of an event draws each interest's attention."""
        self.terms.detach()[: manifest.size.feature_rows] *= 0.3

    def forward(self, fields: Fields) -> Embedded:
        tensor = partial(upload, device=self.ids.device)
        rows, offsets, weights = map(tensor, (fields.term_rows, fields.term_offsets, fields.term_weights))
        bags_2EI = F.embedding_bag(rows, self.terms, offsets, mode="sum", per_sample_weights=weights)
        context_EI, item_EI = bags_2EI.unflatten(0, (2, len(fields.surface)))
        ids_E2 = tensor(fields.id_rows)
        item_EI = item_EI + (F.embedding(ids_E2.clamp(min=0), self.ids) * (ids_E2 >= 0)[..., None]).sum(1)
        item_EI = item_EI + tensor(fields.text_embedding) @ self.text
        context_EI = context_EI + F.embedding(tensor(fields.hour), self.hours)
        banner_EI = item_EI + F.embedding(tensor(fields.position), self.positions)
        salience_EH = None
        if self.salience is not None:
            salience_EH = (
                F.embedding_bag(rows, self.salience, offsets, mode="sum").unflatten(0, (2, len(ids_E2))).sum(0)
            )
        return Embedded(tensor(fields.surface), context_EI, item_EI, banner_EI, salience_EH)

    def of_tokens(self, events: Embedded, tokens: Tokens) -> Inputs:
        event_T, role_T, gap_T = (upload(values, self.ids.device) for values in (tokens.event, tokens.role, tokens.gap))
        context_TI = F.embedding(event_T, events.context_EI) + F.embedding(gap_T, self.gaps)
        banner_TI, surface_T = F.embedding(event_T, events.banner_EI), events.surface_E[event_T]
        if self.gains is not None:  # a mere sum would leave the layers to find out which items the clicks were on
            banner_TI = banner_TI * F.embedding(role_T, self.gains)
        kind_TI = F.embedding(surface_T, self.surfaces) + F.embedding(role_T, self.roles)
        tokens_TI = kind_TI + context_TI * (role_T <= ORGANIC)[:, None] + banner_TI * (role_T != CONTEXT)[:, None]
        salience_TH = None if events.salience_EH is None else F.embedding(event_T, events.salience_EH)
        return Inputs(tokens_TI, F.embedding(event_T, events.item_EI), surface_T, role_T, salience_TH)

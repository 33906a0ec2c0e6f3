"""The whole model: histories to vectors, and a vector, recent events and banners to logits.

A cached vector is the offline encoder's output, and then the history's counters: see `counters/summary.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.counters import features, summary
from longhist.model.counters.population import Population, Statistics
from longhist.model.inputs.history import Ints
from longhist.model.inputs.tokenizer import tokenize
from longhist.model.inputs.views import Tokens
from longhist.model.manifest import Manifest
from longhist.model.network.embeddings import Embedded, Embeddings
from longhist.model.network.encoder import Encoder
from longhist.model.network.head import CounterHead
from longhist.model.network.towers import Towers, inner_products


@dataclass(frozen=True)
class Events:
    embedded: Embedded
    statistics: Statistics | None
    """None in a model with no counters and no factors."""


@dataclass(frozen=True)
class Encoded:
    """One pass of an encoder, with an output for each view."""

    events: Events
    tokens: Tokens
    outputs_VO: Tensor


@dataclass(frozen=True)
class Banners:
    """All that scoring needs of some banners. It depends on no user."""

    vectors_BW: Tensor
    items_BI: Tensor
    statistics: Statistics | None

    def __len__(self) -> int:
        return len(self.vectors_BW)

    @classmethod
    def joined(cls, parts: Sequence["Banners"]) -> "Banners":
        if len(parts) == 1:
            return parts[0]
        statistics = [part.statistics for part in parts if part.statistics]
        vectors_BW, items_BI = torch.cat([p.vectors_BW for p in parts]), torch.cat([p.items_BI for p in parts])
        return cls(vectors_BW, items_BI, Statistics.joined(statistics) if statistics else None)

    def take(self, rows: Ints) -> "Banners":
        row_B = torch.as_tensor(rows, device=self.vectors_BW.device)
        return Banners(self.vectors_BW[row_B], self.items_BI[row_B], self.statistics and self.statistics.take(rows))


class Model(nn.Module):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        size, variant = manifest.size, manifest.variant
        self.manifest = manifest
        self.population = Population.empty(size.factors)
        self.embeddings = Embeddings(manifest)
        self.offline = Encoder(manifest, size.offline_layers) if variant.has_offline else None
        self.runtime: Encoder | None = None
        if variant.architecture == "ceiling":
            self.runtime = Encoder(manifest, size.offline_layers)
        elif variant.has_runtime:
            self.runtime = Encoder(manifest, size.runtime_layers, variant.recent_tokens)
        self.towers = Towers(manifest)
        self.head = CounterHead(size) if size.counter_cells else None

    def events(self, table: pa.Table, folds: Ints | int = 0) -> Events:
        """Training gives each event its user's fold: see `Population`."""
        fields = tokenize(table, self.manifest)
        statistics = self.population.statistics(fields.keys, folds) if fields.keys else None
        return Events(self.embeddings(fields), statistics)

    def encode(self, encoder: Encoder, events: Events, tokens: Tokens) -> Encoded:
        return Encoded(events, tokens, encoder(self.embeddings.of_tokens(events.embedded, tokens), tokens))

    def vectors(self, history: Encoded) -> Tensor:
        """What is cached, for each view of the offline encoder."""
        if history.events.statistics is None:
            return history.outputs_VO
        counters = summary.write(history.events.statistics, history.tokens, self.manifest.size)
        return torch.cat([history.outputs_VO, torch.as_tensor(counters, device=history.outputs_VO.device)], 1)

    def stand_in(self) -> Tensor:
        """The vector of a user with no history."""
        return F.pad(self.towers.stand_in, (0, self.manifest.width - self.manifest.size.output_width))

    def banners(self, events: Events, rows: Ints, *, on_top: bool = True) -> Banners:
        """Section 4.4: training gives a banner the position that it had, and scoring gives every banner the first."""
        embedded, row_B = events.embedded, torch.as_tensor(rows, device=self.towers.stand_in.device)
        items_BI = F.embedding(row_B, embedded.item_EI)
        placed_BI = items_BI + self.embeddings.positions[0] if on_top else F.embedding(row_B, embedded.banner_EI)
        return Banners(self.towers.banner(placed_BI), items_BI, events.statistics and events.statistics.take(rows))

    def logits(self, vectors_VX: Tensor | None, recent: Encoded | None, banners: Banners, view: Ints) -> Tensor:
        """Of a click on each banner, before calibration. `view` says which user and request each is scored for."""
        size, tensor = self.manifest.size, partial(torch.as_tensor, device=banners.items_BI.device)
        offline_VO = None if vectors_VX is None else vectors_VX[:, : size.output_width]
        outputs = offline_VO, recent.outputs_VO if recent else None
        users_VW = self.towers.of_users(*outputs).float()
        logits_B = inner_products(users_VW[:, None], tensor(view), banners.vectors_BW)[:, 0]
        if self.head is None or banners.statistics is None:
            return logits_B

        absent_VO = users_VW.new_zeros(len(users_VW), size.output_width)
        interests_VX = torch.cat([(absent_VO if part is None else part)[:, size.state_width :] for part in outputs], 1)
        cached = np.zeros((len(users_VW), size.vector_width - size.output_width), np.float32)
        if vectors_VX is not None:
            cached = vectors_VX[:, size.output_width :].detach().cpu().numpy()
        latest = None
        if recent and recent.events.statistics and self.runtime:
            latest = features.Recent(recent.events.statistics, recent.tokens, self.runtime.reach)
        counters = features.read(summary.parts(cached, size), latest, banners.statistics, view)
        interests_VHI = interests_VX.unflatten(1, (2 * size.interests, size.input_width))
        return torch.add(logits_B, self.head(counters, view, interests_VHI, banners.items_BI, logits_B))

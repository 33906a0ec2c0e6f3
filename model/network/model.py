"""The whole model: histories to vectors, and a vector, recent events and banners to logits.

A cached vector is the offline encoder's output, and then the history's counters: see `counters/summary.py`.
`tokenized`, `counters` and `head_features` run on the host alone, so workers can call them ahead of the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.counters import features, summary
from longhist.model.counters.features import Features
from longhist.model.counters.population import Population, Statistics
from longhist.model.inputs.history import Ints
from longhist.model.inputs.tokenizer import Fields, Floats, tokenize
from longhist.model.inputs.views import Tokens
from longhist.model.manifest import Manifest
from longhist.model.network.embeddings import Embedded, Embeddings
from longhist.model.network.encoder import Encoder
from longhist.model.network.head import Head
from longhist.model.network.towers import Towers, inner_products
from longhist.model.transfer import upload


@dataclass(frozen=True)
class Tokenized:
    fields: Fields
    statistics: Statistics | None
    """None in a model with no counters and no factors."""


@dataclass(frozen=True)
class Events:
    embedded: Embedded
    statistics: Statistics | None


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
    directions_BI: Tensor
    """Of the items, for the head."""
    statistics: Statistics | None

    def __len__(self) -> int:
        return len(self.vectors_BW)

    @classmethod
    def joined(cls, parts: Sequence["Banners"]) -> "Banners":
        if len(parts) == 1:
            return parts[0]
        statistics = [part.statistics for part in parts if part.statistics]
        vectors_BW = torch.cat([part.vectors_BW for part in parts])
        directions_BI = torch.cat([part.directions_BI for part in parts])
        return cls(vectors_BW, directions_BI, Statistics.joined(statistics) if statistics else None)

    def take(self, rows: Ints) -> "Banners":
        row_B = upload(rows, self.vectors_BW.device)
        vectors_BW, directions_BI = self.vectors_BW.index_select(0, row_B), self.directions_BI.index_select(0, row_B)
        return Banners(vectors_BW, directions_BI, self.statistics and self.statistics.take(rows))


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
        self.head = Head(size) if size.counter_cells else None

    def tokenized(self, table: pa.Table, folds: Ints | int = 0) -> Tokenized:
        """Training gives each event its user's fold: see `Population`."""
        fields = tokenize(table, self.manifest)
        return Tokenized(fields, self.population.statistics(fields.keys, folds) if fields.keys else None)

    def embedded(self, tokenized: Tokenized) -> Events:
        return Events(self.embeddings(tokenized.fields), tokenized.statistics)

    def events(self, table: pa.Table) -> Events:
        return self.embedded(self.tokenized(table))

    def encode(self, encoder: Encoder, events: Events, tokens: Tokens) -> Encoded:
        return Encoded(events, tokens, encoder(self.embeddings.of_tokens(events.embedded, tokens), tokens))

    def counters(self, statistics: Statistics | None, tokens: Tokens) -> Floats:
        """For each view of the offline encoder, what follows its output in the cached vector."""
        if statistics is None:
            return self.no_counters(len(tokens.outputs))
        return summary.write(statistics, tokens, self.manifest.size)

    def no_counters(self, views: int) -> Floats:
        return np.zeros((views, self.manifest.width - self.manifest.size.output_width), np.float32)

    def stand_in(self) -> Tensor:
        """The vector of a user with no history."""
        return F.pad(self.towers.stand_in, (0, self.manifest.width - self.manifest.size.output_width))

    def banners(self, events: Events, rows: Ints, *, on_top: bool = True) -> Banners:
        """Section 4.4: training gives a banner the position that it had, and scoring gives every banner the first."""
        embedded, row_B = events.embedded, upload(rows, self.towers.stand_in.device)
        items_BI = F.embedding(row_B, embedded.item_EI)
        placed_BI = items_BI + self.embeddings.positions[0] if on_top else F.embedding(row_B, embedded.banner_EI)
        directions_BI = self.head.directions(items_BI) if self.head else items_BI
        return Banners(self.towers.banner(placed_BI), directions_BI, events.statistics and events.statistics.take(rows))

    def head_features(
        self, counters: Floats, recent: tuple[Statistics | None, Tokens] | None, banners: Statistics | None, view: Ints
    ) -> Features | None:
        """From each view's cached counters and its recent events. `view` has each banner's."""
        if self.head is None or banners is None:
            return None
        latest = None
        if recent and recent[0] and self.runtime:
            latest = features.Recent(recent[0], recent[1], self.runtime.reach)
        return features.read(summary.parts(counters, self.manifest.size), latest, banners, view)

    def logits_of(
        self,
        offline_VO: Tensor | None,
        runtime_VO: Tensor | None,
        banners: Banners,
        view: Ints,
        counted: Features | None,
    ) -> Tensor:
        """Of a click on each banner, before calibration. `view` says which user and request each is scored for."""
        size, users_VW = self.manifest.size, self.towers.of_users(offline_VO, runtime_VO).float()
        logits_B = inner_products(users_VW[:, None], upload(view, users_VW.device), banners.vectors_BW)[:, 0]
        if self.head is None or counted is None:
            return logits_B
        absent_VO = users_VW.new_zeros(len(users_VW), size.output_width)
        outputs = (absent_VO if part is None else part for part in (offline_VO, runtime_VO))
        interests_VX = torch.cat([part[:, size.state_width :] for part in outputs], 1)
        interests_VHI = interests_VX.unflatten(1, (2 * size.interests, size.input_width))
        return torch.add(logits_B, self.head(counted, view, interests_VHI, banners.directions_BI, logits_B))

    def logits(self, vectors_VX: Tensor | None, recent: Encoded | None, banners: Banners, view: Ints) -> Tensor:
        """Both of the above, for a request that cannot be prepared ahead. It waits for the device."""
        offline_VO, counters = None, self.no_counters(len(recent.outputs_VO) if recent else 0)
        if vectors_VX is not None:
            offline_VO, counters_VX = vectors_VX.tensor_split([self.manifest.size.output_width], 1)
            counters = counters_VX.cpu().numpy()
        events = (recent.events.statistics, recent.tokens) if recent else None
        counted = self.head_features(counters, events, banners.statistics, view)
        return self.logits_of(offline_VO, recent.outputs_VO if recent else None, banners, view, counted)

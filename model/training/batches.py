"""Users packed into batches by tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from torch import nn

from longhist.model.inputs.hashing import stable_hash
from longhist.model.inputs.history import NEVER, Ints, Timelines, to_micros
from longhist.model.inputs.ragged import spans
from longhist.model.inputs.views import pack
from longhist.model.manifest import Manifest

Corpus = Callable[[np.random.Generator], Iterable[Timelines]]
"""This process's share of the users, in chunks, in an order that the generator decides."""

MAX_PIECES = 16  # of one user, so that a bot cannot take over an epoch


@dataclass(frozen=True)
class Batch:
    timelines: Timelines
    fresh: NDArray[np.bool_]
    """The events to learn from. The others are there as history, and another batch learns from them."""
    tokens: int
    negatives: pa.Table
    """Engagements of many users, to draw negatives from."""

    def draw_negatives(self, count: int, rng: np.random.Generator) -> pa.Table:
        return self.negatives.take(rng.choice(len(self.negatives), min(count, len(self.negatives)), replace=False))


class Objective(nn.Module):
    """Its `forward` takes the examples that `prepare` has made, and gives the losses by name."""

    def prepare(self, batch: Batch, rng: np.random.Generator) -> object | None:
        """All the host's work, which reads no weights, so workers do it ahead. None if there is nothing to learn."""
        raise NotImplementedError


def usable(chunk: Timelines, manifest: Manifest) -> Timelines:
    """What a model may learn from. An impression keeps its click, however late that came."""
    until = to_micros(manifest.trained_until) if manifest.trained_until else NEVER
    return chunk.keep(chunk.times < until).newest(manifest.surfaces, (MAX_PIECES + 1) * manifest.max_tokens // 2)


def batches(corpus: Corpus, manifest: Manifest, since: int, budget: int, rng: np.random.Generator) -> Iterator[Batch]:
    """Events before `since` are only history, and a user or a piece with no later one is passed over."""
    for chunk in corpus(rng):
        chunk = usable(chunk, manifest)
        negatives = chunk.events.filter(chunk.engagements(manifest.surfaces))
        before = np.r_[0, np.cumsum(chunk.tokens(manifest.surfaces))]
        # A history that is too long goes in pieces that overlap by half: each event still has half a window behind it.
        half = manifest.max_tokens // 2 - 1
        first, last = before[chunk.offsets[:-1]], before[chunk.offsets[1:]]
        counts = np.where(last > first, np.maximum(1, -((first - last) // half) - 1), 0)
        user, piece = spans(np.zeros_like(counts), counts)
        order = rng.permutation(len(user))
        user, piece = user[order], piece[order]
        start, fresh_from, stop = (
            np.searchsorted(before, np.minimum(first[user] + halves * half, last[user]))
            for halves in (piece, piece + (piece > 0), piece + 2)
        )
        has_news = chunk.times[stop - 1] >= since
        user, start, fresh_from, stop = (column[has_news] for column in (user, start, fresh_from, stop))
        for begin, end in pairwise(pack(before[stop] - before[start], budget)):
            owner, rows = spans(start[begin:end], stop[begin:end])
            offsets = np.searchsorted(owner, np.arange(end - begin + 1))
            timelines = Timelines(chunk.users.take(user[begin:end]), chunk.events.take(rows), offsets)
            tokens = int((before[stop] - before[fresh_from])[begin:end].sum())
            yield Batch(
                timelines, (rows >= fresh_from[begin:end][owner]) & (timelines.times >= since), tokens, negatives
            )


def labels_of(timelines: Timelines) -> NDArray[np.float32]:
    return np.asarray(timelines.click_times != NEVER, np.float32)


def item_hashes(events: pa.Table) -> Ints:
    """What tells two engagements' targets apart. -1 for an event that is about nothing."""
    return stable_hash(pc.coalesce(events["item_id"], events["text"], events["query"]).combine_chunks())

"""The timelines as training reads them. A range of slots is a random set of users."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.parquet import CHUNK_ROWS
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.model.counters.population import Population
from longhist.model.inputs.history import Ints, Timelines
from longhist.model.manifest import Manifest
from longhist.model.training.batches import Corpus, usable
from longhist.model.training.census import count_population
from longhist.model.workers import one_ahead

COUNTED_ROWS = 10_000_000
CHECKED_USERS = 32
CHECKED_TOKENS = 512


def users_in(pinned: PinnedTimelines, first_slot: int, end_slot: int, rank: int = 0, processes: int = 1) -> Corpus:
    """One process's share, in pieces of about a chunk so that memory stays bounded, each read beside the steps."""
    rows = pinned.rows * (end_slot - first_slot) // slots.SLOTS
    edges = np.linspace(first_slot, end_slot, 1 + processes * (1 + rows // (processes * CHUNK_ROWS))).astype(np.int64)
    pieces = [(start, end) for start, end in pairwise(edges.tolist()) if start < end][rank::processes]

    def corpus(rng: np.random.Generator) -> Iterator[Timelines]:
        return one_ahead(chunk for piece in rng.permutation(len(pieces)) for chunk in pinned.scan([pieces[piece]]))

    return corpus


def population_of(pinned: PinnedTimelines, manifest: Manifest) -> Population:
    """Of a sample of the users, if there are many. Every process counts the same one."""
    end_slot = round(slots.SLOTS * min(1.0, COUNTED_ROWS / max(pinned.rows, 1)))
    return count_population((usable(chunk, manifest) for chunk in pinned.scan([(0, end_slot)])), manifest)


def sample_for_checks(pinned: PinnedTimelines, manifest: Manifest) -> tuple[Timelines, Ints]:
    """Some real histories, and their impressions. They are cut short: rounding acts on each token alone."""
    chunk = next(pinned.scan()).newest(manifest.surfaces, CHECKED_TOKENS)
    sample = chunk.take(np.flatnonzero(chunk.lengths)[:CHECKED_USERS])
    return sample, np.flatnonzero(pc.equal(sample.events["surface"], manifest.target_surface or ""))

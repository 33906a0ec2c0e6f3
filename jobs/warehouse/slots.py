"""A user's slot is the CRC-32 of their id. Files are sorted by it, and buckets and shards are ranges of it."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from longhist.model.inputs.history import Ints

SLOTS = 1 << 32

Ranges = Sequence[tuple[int, int]]
"""Sorted and disjoint; each includes its start but not its end."""

ALL: Ranges = ((0, SLOTS),)


def of(users: Iterable[str]) -> Ints:
    return np.fromiter((zlib.crc32(user.encode()) for user in users), np.int64)


def around(users: Iterable[str]) -> Ranges:
    return [(slot, slot + 1) for slot in np.unique(of(users)).tolist()]


def split(parts: int) -> list[Ranges]:
    """Part `i` has the slots for which `slot * parts // SLOTS == i`."""
    return [[edges] for edges in pairwise(-(-SLOTS * part // parts) for part in range(parts + 1))]


def overlap(ranges: Ranges, first: Ints, last: Ints) -> NDArray[np.bool_]:
    """Whether each span from `first` to `last`, both included, has a slot in `ranges`."""
    starts, ends = np.array([*ranges, (SLOTS, SLOTS)], np.int64).T
    return np.asarray(starts[np.searchsorted(ends, first, side="right")] <= last)


def share_below(ranges: Ranges, slot: int) -> float:
    """How much of `ranges` a scan that has reached `slot` has covered."""
    starts, ends = np.array(ranges, np.int64).T
    return float((np.clip(slot, starts, ends) - starts).sum() / (ends - starts).sum())

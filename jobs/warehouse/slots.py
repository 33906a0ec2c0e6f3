"""A user's slot is the CRC-32 of their id. Files are sorted by it, and buckets and shards are ranges of it."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhist.model.inputs.history import Ints

SLOTS = 1 << 32

Ranges = Sequence[tuple[int, int]] | Ints
"""Pairs of a start, which is included, and an end, which is not. They are sorted and disjoint."""

ALL: Ranges = ((0, SLOTS),)


def of(users: Iterable[str]) -> Ints:
    return np.fromiter((zlib.crc32(user.encode()) for user in users), np.int64)


def around(users: Iterable[str]) -> Ranges:
    return only(of(users))


def only(slots: ArrayLike) -> Ints:
    """The ranges that hold these slots and no others."""
    starts = np.sort(np.asarray(slots, np.int64))  # np.unique takes many times as long
    starts = starts[np.diff(starts, prepend=-1) != 0]
    return np.stack([starts, starts + 1]).T


def split(parts: int) -> list[Ranges]:
    """Part `i` has the slots for which `slot * parts // SLOTS == i`."""
    return [[edges] for edges in pairwise(-(-SLOTS * part // parts) for part in range(parts + 1))]


def as_array(ranges: Ranges) -> Ints:
    """One row for each range. The functions below take this form without copying it."""
    return np.asfortranarray(np.asarray(ranges, np.int64).reshape(-1, 2))


def overlap(ranges: Ranges, first: Ints, last: Ints) -> NDArray[np.bool_]:
    """Whether each span from `first` to `last`, both included, has a slot in `ranges`."""
    starts, ends = as_array(ranges).T
    if not len(starts):
        return np.zeros(len(first), bool)
    nearest = np.searchsorted(ends, first, side="right")
    return np.asarray((nearest < len(starts)) & (starts.take(nearest, mode="clip") <= last))


def share_below(ranges: Ranges, slot: int) -> float:
    """How much of `ranges` a scan that has reached `slot` has covered."""
    starts, ends = as_array(ranges).T
    return float((np.clip(slot, starts, ends) - starts).sum() / (ends - starts).sum())

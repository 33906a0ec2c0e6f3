"""A user's engagement counts by key, as a hash table that fits in a vector.

A sum of item embeddings blurs a few hundred items into noise. This keeps the most useful keys exactly. A key's hash
chooses a set of eight cells, which keeps the eight keys of highest priority. A cell is one fp16 number:

    sign       whether the key was engaged with in the newest quarter of the history
    exponent   its count, on a logarithmic scale; 0 for an empty cell
    mantissa   ten more bits of its hash, so an absent key is taken for a present one at most 8 times in 1,024

It is all integer arithmetic, so every machine and every precision writes the same bits.
"""

import numpy as np
from numpy.typing import NDArray

from longhist.model.counters.population import SHOWN, Statistics
from longhist.model.counters.totals import TOKEN_BITS, TOKEN_MASK, is_engagement
from longhist.model.inputs.history import Ints
from longhist.model.inputs.keys import kind_of
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Tokens, Windows
from longhist.model.manifest import CELLS_PER_SET

MANTISSA_BITS, SIGN_BIT = 10, 15
COUNTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512])
"""The least count that each exponent stands for, from 1 up."""
KIND_WEIGHTS = np.array([128, 16, 16, 16, 0])
"""Items come first, since nothing else in the vector can tell them apart. Words get the cells that are left."""
FEATURES = 4


def write(statistics: Statistics, tokens: Tokens, windows: Windows, cells: int) -> NDArray[np.float16]:
    """The table of each window. Windows must begin where their segment does."""
    sets, engaged = cells // CELLS_PER_SET, np.flatnonzero(is_engagement(tokens, windows.items))
    event, entry = statistics.entries(tokens.event[windows.items[engaged]])
    if not len(entry):
        return np.zeros((len(windows.stop), cells), np.float16)
    item, key = engaged[event], statistics.keys.values[entry]
    segment = tokens.segment_start[windows.items[item]]

    # Each engagement with a key is an update to the table, with the key's count so far.
    by_key = np.argsort(key << TOKEN_BITS | item, kind="stable")
    count, run = np.empty_like(key), _runs(key[by_key], segment[by_key])
    count[by_key] = 1 + np.arange(len(key)) - np.searchsorted(run, run)
    # A key that is often advertised will often be asked for.
    shown = statistics.counts(statistics.key_rows[entry])[:, SHOWN]
    priority = count * (1 + KIND_WEIGHTS[kind_of(key)] * (1 + 2 * shown.astype(np.int64)))
    set_number, fingerprint = _address(key, sets)
    bits = np.searchsorted(COUNTS, count, "right") << MANTISSA_BITS | fingerprint

    order = np.argsort(place := set_number << TOKEN_BITS | item, kind="stable")
    held = _held_after_each(key[order], priority[order], _runs(set_number[order], segment[order]))
    place, bits, item = place[order], np.r_[bits[order], 0].astype(np.uint16), np.r_[item[order], -1]

    set_start = np.arange(sets) << TOKEN_BITS
    latest = np.searchsorted(place, set_start + windows.stop[:, None]) - 1
    is_own = (latest >= 0) & (place[latest] >= set_start + windows.start[:, None])
    update = np.where(is_own[..., None], held[latest], -1).reshape(len(latest), cells)
    is_new = item[update] >= newest_quarter(windows)[:, None]
    return np.asarray(bits[update] | is_new.astype(np.uint16) << SIGN_BIT).view(np.float16)


def read(tables: NDArray[np.float16], view: Ints, keys: Ints) -> Floats:
    """For each key in its view's table: whether it is there, its count, whether it is new, and if it may be evicted."""
    sets = tables.shape[1] // CELLS_PER_SET
    set_number, fingerprint = _address(keys, sets)
    bits = tables.view(np.uint16).reshape(-1, CELLS_PER_SET).take(view * sets + set_number, 0)
    matches = np.flatnonzero(((bits & (1 << MANTISSA_BITS) - 1) == fingerprint[:, None].astype(np.uint16)) & (bits > 0))
    found, first = np.unique(matches // CELLS_PER_SET, return_index=True)
    own = bits.take(matches[first]).astype(np.int64)
    count = COUNTS.take((own % (1 << SIGN_BIT) >> MANTISSA_BITS) - 1, mode="clip")
    features = np.zeros((len(keys), FEATURES), np.float32)
    features[:, -1] = bits[:, -1] > 0
    features[found] = np.transpose([np.ones_like(own), np.log1p(count) / 2, own >> SIGN_BIT, np.zeros_like(own)])
    return features


def newest_quarter(windows: Windows) -> Ints:
    """Where it starts, in each window."""
    return np.asarray(windows.stop - (windows.stop - windows.start + 3) // 4)


def _address(keys: Ints, sets: int) -> tuple[Ints, Ints]:
    """Each key's set and fingerprint, by Fibonacci hashing."""
    mixed = (keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(np.int64)
    return (mixed >> MANTISSA_BITS) % sets, mixed % (1 << MANTISSA_BITS)


def _held_after_each(key: Ints, priority: Ints, table: Ints) -> Ints:
    """After each update, those that its set's cells hold, or -1. Updates come by `table`: one set of one user.

    The first cell holds the running maximum. Whatever loses there, the update or the one that it displaced, goes on
    to the second cell, and so on: so each cell is one pass over the updates, for all cutoffs at once.
    """
    by_priority = np.r_[-1, np.argsort(priority, kind="stable")]
    rank = np.empty_like(key)
    rank[by_priority[1:]] = 1 + np.arange(len(key))  # 0 is for no update
    is_first, held = np.r_[True, np.diff(table) != 0], np.empty((len(key), CELLS_PER_SET), np.int64)
    offered = rank
    for cell in range(CELLS_PER_SET):
        winner = np.maximum.accumulate(table << TOKEN_BITS | offered) & TOKEN_MASK
        held[:, cell] = by_priority[winner]
        loser = np.minimum(offered, np.where(is_first, 0, np.roll(winner, 1)))
        is_outdated = (loser != rank) & (key[by_priority[loser]] == key)  # the same key, at its earlier count
        offered = np.where(is_outdated, 0, loser)
    return held


def _runs(one: Ints, other: Ints) -> Ints:
    """Numbers the stretches over which neither changes."""
    return np.cumsum(np.r_[False, (np.diff(one) != 0) | (np.diff(other) != 0)], dtype=np.int64)

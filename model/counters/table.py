"""A user's engagement counts by key, as a hash table that fits in a vector.

A sum of item embeddings blurs a few hundred items into noise. This keeps the most useful keys exactly. A key's hash
chooses a set of eight cells, which keeps the eight keys of highest priority. A cell is one fp16 number:

    sign       whether the key was engaged with in the newest quarter of the history
    exponent   its count, on a logarithmic scale; 0 for an empty cell
    mantissa   ten more bits of its hash, so an absent key is taken for a present one at most 8 times in 1,024

It is all integer arithmetic, so every machine and every precision writes the same bits.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longhist.model.counters.population import SHOWN, Statistics
from longhist.model.counters.totals import TOKEN_BITS, TOKEN_MASK, is_engagement
from longhist.model.inputs.hashing import modulo
from longhist.model.inputs.history import NEVER, Ints
from longhist.model.inputs.keys import kind_of
from longhist.model.inputs.ragged import stable_order
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Tokens, Windows
from longhist.model.manifest import CELLS_PER_SET

MANTISSA_BITS, SIGN_BIT = 10, 15
COUNTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512])
"""The least count that each exponent stands for, from 1 up."""
EXPONENTS = np.searchsorted(COUNTS, np.arange(COUNTS[-1] + 1), "right")
KIND_WEIGHTS = np.array([128, 16, 16, 16, 0])
"""Items come first, since nothing else in the vector can tell them apart. Words get the cells that are left."""
FEATURES = 4


@dataclass(frozen=True)
class Updates:
    """Engagements with keys, oldest first. Each offers its key, with the count so far, to a set of its user's table."""

    item: Ints
    """The place of its event among the windows' items."""
    key: Ints
    priority: Ints
    set_number: Ints
    bits: NDArray[np.uint16]
    """Its cell, but for the sign."""


def write(statistics: Statistics, tokens: Tokens, windows: Windows, cells: int) -> NDArray[np.float16]:
    """The table of each window. Windows must be in order, and begin where their segment does."""
    sets, tables = cells // CELLS_PER_SET, np.zeros((len(windows.stop), cells), np.uint16)
    updates = _updates(statistics, tokens, windows, sets)
    if len(updates.key):
        are_apart = (windows.start[1:] >= windows.stop[:-1]).all()
        cell, update = (_best_in_each_window if are_apart else _held_at_each_stop)(updates, windows, sets)
        is_new = updates.item[update] >= newest_quarter(windows)[cell // cells]
        tables.ravel()[cell] = updates.bits[update] | is_new.astype(np.uint16) << SIGN_BIT
    return tables.view(np.float16)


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
    return modulo(mixed >> MANTISSA_BITS, sets), mixed & ((1 << MANTISSA_BITS) - 1)


def _updates(statistics: Statistics, tokens: Tokens, windows: Windows, sets: int) -> Updates:
    """Without those that their key's next engagement replaces before any window stops."""
    window = np.bincount(windows.stop, minlength=len(windows.items) + 1)[:-1].cumsum()  # the first to stop after each
    is_seen = np.append(windows.start, NEVER)[window] <= np.arange(len(window))
    engaged = np.flatnonzero(is_engagement(tokens, windows.items) & is_seen)
    event, entry = statistics.entries(tokens.event[windows.items[engaged]])
    key = statistics.keys.values.take(entry)

    by_key = stable_order(key)
    sorted_key, sorted_window = key.take(by_key), window[engaged].take(event.take(by_key))
    lasts = np.flatnonzero(_ends_of_runs(sorted_key, sorted_window))
    # A count runs on from window to window of a segment.
    firsts = _starts_of_runs(sorted_key[lasts], windows.start[sorted_window[lasts]])
    counts = lasts - np.append(-1, lasts)[firsts]
    in_time = stable_order(by_key[lasts])
    kept, count = by_key[lasts[in_time]], counts[in_time]

    key = key[kept]
    # A key that is often advertised will often be asked for.
    shown = statistics.counts(statistics.in_all_periods(statistics.key_rows[entry[kept]]))[:, SHOWN]
    priority = count * (1 + KIND_WEIGHTS[kind_of(key)] * (1 + 2 * shown.astype(np.int64)))
    set_number, fingerprint = _address(key, sets)
    bits = EXPONENTS.take(count, mode="clip") << MANTISSA_BITS | fingerprint
    return Updates(engaged[event[kept]], key, priority, set_number, bits.astype(np.uint16))


def _best_in_each_window(updates: Updates, windows: Windows, sets: int) -> tuple[Ints, Ints]:
    """The cells that are in use, numbered through all the tables, and the update in each. No windows may overlap."""
    window = np.arange(len(windows.stop)).repeat(np.diff(updates.item.searchsorted(windows.stop), prepend=0))
    place = window * sets + updates.set_number
    best_first = stable_order(updates.priority)[::-1]
    order = best_first[stable_order(place[best_first])]
    place = place[order]
    rank = np.arange(len(place)) - _starts_of_runs(place)
    held = np.flatnonzero(rank < CELLS_PER_SET)
    return place[held] * CELLS_PER_SET + rank[held], order[held]


def _held_at_each_stop(updates: Updates, windows: Windows, sets: int) -> tuple[Ints, Ints]:
    """The same for any windows, such as a user's at many cutoffs."""
    order = stable_order(updates.set_number)
    set_number, item = updates.set_number[order], updates.item[order]
    table = _starts_of_runs(set_number, windows.start[windows.stop.searchsorted(updates.item, "right")][order])
    held = _held_after_each(updates.key[order], updates.priority[order], table)

    place, set_start = set_number << TOKEN_BITS | item, np.arange(sets) << TOKEN_BITS
    latest = place.searchsorted(set_start + windows.stop[:, None]) - 1
    is_own = (latest >= 0) & (place[latest] >= set_start + windows.start[:, None])
    update = np.where(is_own[..., None], held[latest], -1).ravel()
    cell = np.flatnonzero(update >= 0)
    return cell, order[update[cell]]


def _held_after_each(key: Ints, priority: Ints, table: Ints) -> Ints:
    """After each update, those that its set's cells hold, or -1. Updates come by `table`: one set of one user.

    The first cell holds the running maximum. Whatever loses there, the update or the one that it displaced, goes on
    to the second cell, and so on: so each cell is one pass over the updates, for all cutoffs at once.
    """
    by_priority = np.append(-1, stable_order(priority))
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


def _ends_of_runs(*columns: Ints) -> NDArray[np.bool_]:
    """Whether each row is the last of a stretch over which no column changes."""
    is_end = np.zeros(len(columns[0]), bool)
    for column in columns:
        is_end[:-1] |= column[1:] != column[:-1]
    is_end[-1:] = True
    return is_end


def _starts_of_runs(*columns: Ints) -> Ints:
    """For each row, the first row of its stretch."""
    starts = np.arange(len(columns[0]))
    starts[1:] *= _ends_of_runs(*columns)[:-1]
    return np.maximum.accumulate(starts)

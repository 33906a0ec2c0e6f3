"""What counters count by. An event has a key for its item, its whole text, and each of its features and words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longhist.model.inputs.ragged import Ints, Lists, interleaved, offsets_of

KINDS = 5
ITEM, TEXT, LINE, FEATURE, WORD = range(KINDS)
"""A line is the text and all the features together, such as one maker's products of one type."""
CONTEXT = KINDS
HASH_BITS = 32
HASH_MASK = (1 << HASH_BITS) - 1


@dataclass(frozen=True)
class CounterKeys:
    """Event `i` has `values[offsets[i]:offsets[i + 1]]`, in the order of their kinds. Each is a kind and a hash."""

    offsets: Ints
    values: Ints
    context: Ints
    """Each event's surface and page, as one key."""
    times: Ints


def keys_of(
    items: Ints, texts: Ints, features: Lists, words: Sequence[Lists], contexts: Ints, times: Ints
) -> CounterKeys:
    """From each event's hashes. An item or a text is -1 where the event has none."""
    all_features = features.sums()
    lines = np.where((texts >= 0) & (all_features > 0), (texts + all_features) & HASH_MASK, -1)
    parts = [(kind, Lists.of_singles(hashes)) for kind, hashes in ((ITEM, items), (TEXT, texts), (LINE, lines))]
    parts += [(FEATURE, features), *((WORD, some) for some in words)]
    values, lengths = interleaved([part.with_values(kind << HASH_BITS | part.values) for kind, part in parts])
    return CounterKeys(
        offsets_of(lengths)[:: len(parts)].copy(), values, CONTEXT << HASH_BITS | contexts & HASH_MASK, times
    )


def kind_of(keys: Ints) -> Ints:
    return keys >> HASH_BITS


def identities(keys: CounterKeys) -> Ints:
    """Each event's item or, with no id, its text. -1 where it has neither."""
    first = np.append(keys.values, -1)[keys.offsets[:-1]]
    return np.where((keys.offsets[1:] > keys.offsets[:-1]) & (kind_of(first) <= TEXT), first, -1)


class KeyIndex:
    """Finds keys in a sorted array, whose last key is greater than any real one and stands for all that are absent.

    A binary search misses the cache at most of its steps. Keys are hashes, so their low bits find most at once.
    """

    MAX_SLOTS = 1 << 22
    SHARED = -1
    """In a slot that several keys have, which are then searched for."""

    def __init__(self, keys: Ints) -> None:
        self._keys, self._mask = keys, min(32 << len(keys).bit_length(), self.MAX_SLOTS) - 1
        slots = self._slots(keys[:-1])
        self._rows = np.full(self._mask + 1, len(keys) - 1, np.int32)
        self._rows[slots] = np.arange(len(slots))
        self._rows[slots[self._rows[slots] != np.arange(len(slots))]] = self.SHARED

    def rows(self, keys: Ints) -> Ints:
        rows = self._rows.take(self._slots(keys)).astype(np.int64)
        unsure = np.flatnonzero(rows == self.SHARED)
        rows[unsure] = self._keys.searchsorted(keys[unsure])
        return np.where(self._keys.take(rows) == keys, rows, len(self._keys) - 1)

    def _slots(self, keys: Ints) -> Ints:
        """A text of one word has that word's hash, so the kind must count too."""
        return (keys + kind_of(keys)) & self._mask

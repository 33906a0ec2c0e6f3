"""What counters count by. An event has a key for its item, its whole text, and each of its features and words."""

from dataclasses import dataclass

import numpy as np

from longhist.model.inputs.history import Ints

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
    items: Ints, texts: Ints, features: tuple[Ints, Ints], words: tuple[Ints, Ints], contexts: Ints, times: Ints
) -> CounterKeys:
    """From hashes, which are -1 for what an event lacks. Features and words are each a pair of events and hashes."""
    every = np.arange(len(items))
    all_features = np.bincount(*features, len(items)).astype(np.int64)
    lines = np.where((texts >= 0) & (all_features > 0), (texts + all_features) & HASH_MASK, -1)
    kinds = [(every, items), (every, texts), (every, lines), features, words]
    event, hashes = (np.concatenate(column) for column in zip(*kinds, strict=True))
    values = np.repeat(np.arange(KINDS), [len(events) for events, _ in kinds]) << HASH_BITS | hashes
    event, values = event[hashes >= 0], values[hashes >= 0]
    offsets = np.r_[0, np.cumsum(np.bincount(event, minlength=len(items)))]
    return CounterKeys(
        offsets, values[np.argsort(event, kind="stable")], CONTEXT << HASH_BITS | contexts & HASH_MASK, times
    )


def kind_of(keys: Ints) -> Ints:
    return keys >> HASH_BITS


def identities(keys: CounterKeys) -> Ints:
    """Each event's item or, with no id, its text. -1 where it has neither."""
    first = np.r_[keys.values, -1][keys.offsets[:-1]]
    return np.where((np.diff(keys.offsets) > 0) & (kind_of(first) <= TEXT), first, -1)

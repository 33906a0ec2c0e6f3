"""Sharing out work of uneven sizes."""

import heapq
from collections.abc import Sequence


def pack(weights: Sequence[int], bins: int) -> list[list[int]]:
    """The indices of the items in each bin: heaviest first, each goes to the bin that is then lightest."""
    packed: list[list[int]] = [[] for _ in range(bins)]
    lightest = [(0, 0, number) for number in range(bins)]  # weight, items, bin
    for item in sorted(range(len(weights)), key=lambda item: -weights[item]):
        weight, items, number = lightest[0]
        packed[number].append(item)
        heapq.heapreplace(lightest, (weight + weights[item], items + 1, number))
    return packed

"""Lists of uneven lengths, and orders, in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

FEW = 256
"""For fewer values than this, the number of calls costs more than the work."""


@dataclass(frozen=True)
class Lists:
    """List `i` is `values[start[i]:][:length[i]]`. Equal lists may share their place."""

    values: Ints
    start: Ints
    length: Ints

    @classmethod
    def of_lengths(cls, values: Ints, length: Ints) -> Self:
        """The values are the lists end to end, but for negative ones, which are left out."""
        offsets = offsets_of(length)
        if not (is_kept := values >= 0).all():
            values, offsets = values[is_kept], offsets_of(is_kept)[offsets]
        return cls(values, offsets[:-1], offsets[1:] - offsets[:-1])

    @classmethod
    def of_singles(cls, values: Ints) -> Self:
        """Each list has one value, or none where that is negative."""
        return cls(values, np.arange(len(values)), (values >= 0).astype(np.int64))

    def __getitem__(self, some: slice | Ints) -> Self:
        return type(self)(self.values, self.start[some], self.length[some])

    def with_values(self, values: Ints) -> Self:
        return type(self)(values, self.start, self.length)

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """The other lists become empty."""
        return type(self)(self.values, self.start, self.length * kept)

    def sums(self) -> Ints:
        so_far = offsets_of(self.values)
        return np.asarray(so_far[self.start + self.length] - so_far[self.start])


def interleaved(parts: Sequence[Lists]) -> tuple[Ints, Ints]:
    """The values of each part's first list, then of each part's second, and so on; and those lists' lengths.

    ([a, b], [c]) and ([], [d]) give a, b, c, d and 2, 0, 1, 1.
    """
    start, length = np.empty((2, len(parts[0].start), len(parts)), np.int64)
    first = 0
    for column, part in enumerate(parts):
        start[:, column], length[:, column] = part.start + first, part.length
        first += len(part.values)
    values = np.concatenate([part.values for part in parts])
    return values.take(ranges(start.ravel(), length.ravel())), length.ravel()


def offsets_of(sizes: NDArray[np.integer] | NDArray[np.bool_]) -> Ints:
    """Where each starts when they are laid end to end, and then where the last ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Ranges of integers, end to end."""
    values: Ints = (starts + lengths - lengths.cumsum()).repeat(lengths)
    values += np.arange(len(values))
    return values


def spans(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Ranges laid end to end: for each element, which range it is of, and its value."""
    lengths = stops - starts
    span = np.arange(len(lengths)).repeat(lengths)
    return span, np.arange(len(span)) + (stops - lengths.cumsum()).take(span)


def stable_order(values: Ints) -> Ints:
    """A stable `argsort` of values that are not negative. Sorting them with their indices attached is much faster."""
    bits = len(values).bit_length()
    if len(values) < FEW or int(values.max()).bit_length() + bits > 63:
        return values.argsort(kind="stable")
    tagged = values << bits | np.arange(len(values))
    tagged.sort()
    return tagged & ((1 << bits) - 1)

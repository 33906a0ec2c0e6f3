"""What all users' events say of each key: its counts, and its place in a factorisation.

A statistic that includes a user's own clicks predicts those clicks too well, and a model trained on it would trust it
too much. So users are split into folds, and training reads for each user the statistics of the other folds. Other
users' clicks in the same campaign flatter it too, since serving has only those of earlier ones. So time is split into
periods, and the counts also leave out the event's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from longhist.model.inputs.hashing import stable_hash
from longhist.model.inputs.history import Ints
from longhist.model.inputs.keys import CounterKeys, KeyIndex, identities
from longhist.model.inputs.ragged import offsets_of, ranges, spans
from longhist.model.inputs.tokenizer import Floats

FOLDS, PERIODS = 8, 6
SHOWN, CLICKS, ORGANIC, USERS = range(4)
"""The columns of the counts. `USERS` is how many users engaged with the key."""
PRIOR_IMPRESSIONS = 4
"""A key's click rate is drawn towards everyone's as if by this many more impressions."""


@dataclass(frozen=True)
class Population:
    """Tables by key. Fold 0 has all users and period 0 all times; any other leaves out its own. Only 0 is saved."""

    keys: Ints
    """Sorted. The last is greater than any real key, and its row of zeros stands for every key that is not here."""
    counts: Floats
    """By period and fold, as one axis."""
    factors: Floats
    """By fold."""
    mean_click_rate: float
    period_ends: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    turnover: float = 0
    """The share of the last period's impressions whose items had no event before it."""

    @classmethod
    def empty(cls, factors: int) -> Self:
        keys = np.array([np.iinfo(np.int64).max])
        return cls(keys, np.zeros((1, 1, USERS + 1), np.float32), np.zeros((1, 1, factors), np.float32), 0.5)

    @classmethod
    def read(cls, file: Path) -> Self:
        saved = load_file(file)
        return cls(saved["keys"], saved["counts"], saved["factors"], saved["mean_click_rate"].item())

    def write(self, file: Path) -> None:
        rate = np.array([self.mean_click_rate])
        save_file(
            {"keys": self.keys, "counts": self.counts[:1], "factors": self.factors[:1], "mean_click_rate": rate}, file
        )

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys)

    def rows(self, keys: Ints) -> Ints:
        return self._index.rows(keys)

    def statistics(self, keys: CounterKeys, folds: Ints | int = 0) -> "Statistics":
        periods = (folds > 0) * periods_of(keys.times, self.period_ends)
        first_row = (periods * (1 + FOLDS) + folds) * len(self.keys)
        key_rows = np.repeat(first_row, np.diff(keys.offsets)) + self.rows(keys.values)
        return Statistics(keys, self, key_rows, first_row + self.rows(identities(keys)))


@dataclass(frozen=True)
class Statistics:
    """Some events' keys, and where the population has them: rows of its tables, which are laid end to end."""

    keys: CounterKeys
    population: Population
    key_rows: Ints
    item_rows: Ints
    """For each event."""

    @classmethod
    def joined(cls, parts: Sequence["Statistics"]) -> "Statistics":
        def column(path: str) -> Ints:
            return np.concatenate(list(map(attrgetter(path), parts)))

        offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.keys.offsets) for part in parts)]))
        keys = CounterKeys(offsets, column("keys.values"), column("keys.context"), column("keys.times"))
        return cls(keys, parts[0].population, column("key_rows"), column("item_rows"))

    def counts(self, rows: Ints) -> Floats:
        return np.take(self.population.counts.reshape(-1, USERS + 1), rows, 0)

    def factors(self, rows: Ints) -> Floats:
        folds, keys, rank = self.population.factors.shape
        return np.take(self.population.factors.reshape(folds * keys, rank), rows, 0, mode="wrap")

    def in_all_periods(self, rows: Ints) -> Ints:
        return rows % ((1 + FOLDS) * len(self.population.keys))

    def click_rates(self, rows: Ints) -> Floats:
        counts, prior = self.counts(rows), np.float32(PRIOR_IMPRESSIONS * self.population.mean_click_rate)
        return (counts[:, CLICKS] + prior) / (counts[:, SHOWN] + PRIOR_IMPRESSIONS)

    def traits(self, rows: Ints) -> Floats:
        """Of each key: its impressions, its organic events, its log odds of a click, and how often users come back."""
        counts, rate, mean = self.counts(rows), self.click_rates(rows), self.population.mean_click_rate
        repeats = (counts[:, CLICKS] + counts[:, ORGANIC] + 1.5) / (counts[:, USERS] + 1)
        traits = np.log(
            [counts[:, SHOWN] + 1, counts[:, ORGANIC] + 1, rate / (1 - rate) * ((1 - mean) / mean), repeats]
        )
        traits[:2] = traits[:2] / 3 - 1
        return np.asarray(traits.T)

    def as_if_new(self, is_new: NDArray[np.bool_]) -> "Statistics":
        """As if nobody had seen some events' items before, nor the keys that owe most of their counts to them."""
        event, unknown = np.arange(len(is_new)).repeat(np.diff(self.keys.offsets)), len(self.population.keys) - 1
        of_keys, of_items = (self.counts(rows)[:, :USERS].sum(1) for rows in (self.key_rows, self.item_rows))
        key_rows = np.where(is_new[event] & (of_keys <= 2 * of_items[event]), unknown, self.key_rows)
        return Statistics(self.keys, self.population, key_rows, np.where(is_new, unknown, self.item_rows))

    def entries(self, events: Ints) -> tuple[Ints, Ints]:
        """The keys of some events, end to end: for each, which of `events` it is of, and its place in `keys.values`."""
        return spans(self.keys.offsets[events], self.keys.offsets[events + 1])

    def take(self, events: Ints) -> "Statistics":
        lengths = self.keys.offsets[events + 1] - self.keys.offsets[events]
        entry, offsets = ranges(self.keys.offsets[events], lengths), offsets_of(lengths)
        keys = CounterKeys(offsets, self.keys.values[entry], self.keys.context[events], self.keys.times[events])
        return Statistics(keys, self.population, self.key_rows[entry], self.item_rows[events])


def folds_of(users: pa.Array) -> Ints:
    return 1 + stable_hash(users) % FOLDS


def periods_of(times: Ints, ends: Ints) -> Ints:
    return 1 + ends.searchsorted(times, "right")

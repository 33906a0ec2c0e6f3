"""Candidates depend on no user, so each is embedded once for each model version."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from longhist.model.inference.scorer import Candidates, Scorer
from longhist.model.inputs.history import Ints

CAPACITY = 100_000
NEW_SHARE = 1 / 32
"""Adding to a table copies it. So new candidates go in a small one, which joins the large one at this share of it."""

Candidate = str | int | Mapping[str, Any]
"""An item's id, or the item's columns."""


class CandidateCache:
    """For one thread at a time. When it is full it starts again, and the candidates in use are embedded anew."""

    def __init__(self, scorer: Scorer, capacity: int = CAPACITY) -> None:
        self._scorer, self._capacity = scorer, capacity
        self._old = self._new = self._none = scorer.embed([])
        self._rows = defaultdict[str | None, dict[str | int | bytes, int]](dict)
        """By surface and name: rows of the old table, and then of the new."""

    def embed(self, candidates: Sequence[Candidate], surface: str | None) -> Candidates:
        names = [one if isinstance(one, (str, int)) else _digest(one) for one in candidates]
        rows = self._find(names, surface)
        if unknown := np.count_nonzero(rows < 0):
            if len(self._old) + len(self._new) + unknown > self._capacity:
                self._old = self._new = self._none
                self._rows.clear()
            known, first_row = self._rows[surface], len(self._old) + len(self._new)
            missing = {name: one for name, one in zip(names, candidates, strict=True) if name not in known}
            items = [{"item_id": one} if isinstance(one, str | int) else one for one in missing.values()]
            self._add(self._scorer.embed(items, surface))
            known.update(zip(missing, itertools.count(first_row)))
            rows = self._find(names, surface)
        return self._take(rows)

    def _find(self, names: Sequence[str | int | bytes], surface: str | None) -> Ints:
        """-1 for one that has not been embedded."""
        return np.fromiter(map(self._rows[surface].get, names, itertools.repeat(-1)), np.int64, len(names))

    def _add(self, embedded: Candidates) -> None:
        self._new = Candidates.joined([self._new, embedded])
        if len(self._new) > NEW_SHARE * len(self._old):
            self._old, self._new = Candidates.joined([self._old, self._new]), self._none

    def _take(self, rows: Ints) -> Candidates:
        is_new = rows >= len(self._old)
        if not is_new.any():
            return self._old[rows]
        old_then_new = Candidates.joined([self._old[rows[~is_new]], self._new[rows[is_new] - len(self._old)]])
        return old_then_new[np.argsort(np.argsort(is_new, kind="stable"))]


def _digest(item: Mapping[str, Any]) -> bytes:
    return hashlib.blake2b(repr(item).encode(), digest_size=16).digest()

"""Candidates depend on no user, so each is embedded once for each model version."""

import hashlib
import itertools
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
    """For one thread. When it is full it starts again, which costs each candidate in use one more embedding."""

    def __init__(self, scorer: Scorer, capacity: int = CAPACITY) -> None:
        self._scorer, self._capacity = scorer, capacity
        self._old = self._new = self._none = scorer.embed([])
        self._rows: dict[tuple[str | None, str | int | bytes], int] = {}
        """Rows of the old table, and then of the new."""

    def embed(self, candidates: Sequence[Candidate], surface: str | None) -> Candidates:
        keys = [(surface, one if isinstance(one, (str, int)) else _digest(one)) for one in candidates]
        rows = list(map(self._rows.get, keys))
        if None in rows:
            if len(self._rows) + rows.count(None) > self._capacity:
                self._old, self._new, self._rows = self._none, self._none, {}
            missing = {key: one for key, one in zip(keys, candidates, strict=True) if key not in self._rows}
            items = [{"item_id": one} if isinstance(one, str | int) else one for one in missing.values()]
            self._add(self._scorer.embed(items, surface))
            self._rows.update(zip(missing, itertools.count(len(self._rows))))
            rows = list(map(self._rows.get, keys))
        return self._take(np.array(rows, np.int64))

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

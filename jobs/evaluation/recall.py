"""For a version that was trained by retrieval alone: how many of users' later engagements its top items hold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from longhist.jobs.evaluation.counting import hashes
from longhist.jobs.evaluation.metrics import percentage
from longhist.jobs.evaluation.sample import MIN_CLICKS, MIN_USERS, Scan, TooFewImpressionsError
from longhist.jobs.evaluation.svd import is_engagement, item_vectors, log_counts
from longhist.model.inputs.history import Ints, Timelines, to_micros
from longhist.model.manifest import Manifest

TOP = (10, 100)
MAX_CANDIDATES = 20_000
MAX_TESTED_USERS = 5_000
MAX_SAMPLED_EVENTS = 5_000_000
USERS_AT_ONCE = 1024

Scores = Callable[[Ints], NDArray[np.floating]]
"""For some users of the sample, a score for each candidate."""


@dataclass(frozen=True)
class Recall:
    """A percentage of the later engagements, with a 95% interval."""

    percent: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.percent:.2f} (95% interval {self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class RecallSample:
    """`earlier` and `later` are engagements. A `user` indexes `histories`, and an `item` `candidates` or is -1."""

    histories: Timelines  # as their vectors had seen them when the period began
    candidates: pa.Table  # one event of each, most engaged with first
    earlier: pd.DataFrame
    later: pd.DataFrame  # distinct, in order of user

    @classmethod
    def draw(cls, scan: Scan, manifest: Manifest, start: datetime, end: datetime) -> Self:
        timelines = Timelines.from_events(pa.concat_tables(_first_chunks(scan, start, end)))
        histories, later = timelines.before(to_micros(start - manifest.lag)), timelines.before(to_micros(end))
        seen = np.flatnonzero(is_engagement(histories, manifest))
        wanted = np.flatnonzero(is_engagement(later, manifest) & (later.times >= to_micros(start)))
        wanted = wanted[histories.lengths[later.owner[wanted]] > 0]

        seen_items = hashes(histories.events["item_id"])[seen]
        items, first, counts = np.unique(seen_items, return_index=True, return_counts=True)
        popular = np.argsort(-counts, kind="stable")[:MAX_CANDIDATES]
        index = pd.Index(items[popular])
        earlier = pd.DataFrame({"user": histories.owner[seen], "item": index.get_indexer(seen_items)})
        pairs = pd.DataFrame({"user": later.owner[wanted], "item": hashes(later.events["item_id"])[wanted]})
        pairs = pairs[pairs["user"].isin(pairs["user"].unique()[:MAX_TESTED_USERS])].drop_duplicates()
        if len(pairs) < MIN_CLICKS or pairs["user"].nunique() < MIN_USERS or len(popular) < 2:
            raise _too_few(start, end)
        tested = pairs.assign(item=index.get_indexer(pairs["item"]))
        return cls(histories, histories.events.take(seen[first[popular]]), earlier[earlier["item"] >= 0], tested)

    def ranks(self, scores: Scores) -> NDArray[np.float64]:
        """For each later engagement, how many candidates are ahead of it. Ties go to the more popular one."""
        user, item = self.later["user"].to_numpy(), self.later["item"].to_numpy()
        users, ranks = np.unique(user), np.full(len(user), np.inf)
        for some in np.array_split(users, -(-len(users) // USERS_AT_ONCE)):
            top = np.argsort(-scores(some), axis=1, kind="stable")[:, : max(TOP)]
            rows = np.flatnonzero(np.isin(user, some))
            found, rank = np.nonzero(top[np.searchsorted(some, user[rows])] == item[rows, None])
            ranks[rows[found]] = rank
        return ranks

    def recall(self, hits: NDArray[np.bool_] | Ints) -> Recall:
        """`hits` may be the difference of two methods' hits."""
        return Recall(*percentage(pd.factorize(self.later["user"])[0], hits.astype(float), np.ones(len(hits))))

    def by_popularity(self) -> Scores:
        return lambda users: np.zeros((len(users), len(self.candidates)))

    def by_svd(self) -> Scores:
        shape = len(self.histories), len(self.candidates)
        counts = log_counts(self.earlier["user"].to_numpy(), self.earlier["item"].to_numpy(), shape)
        items = item_vectors(counts)
        return lambda users: np.asarray(counts[users] @ items @ items.T)


def _first_chunks(scan: Scan, start: datetime, end: datetime) -> Iterator[pa.Table]:
    events = 0
    for chunk in scan():
        yield chunk.events
        if (events := events + len(chunk.events)) >= MAX_SAMPLED_EVENTS:
            return
    if not events:
        raise _too_few(start, end)


def _too_few(start: datetime, end: datetime) -> TooFewImpressionsError:
    return TooFewImpressionsError(
        f"Too few held-out engagements from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC: it takes "
        f"{MIN_CLICKS}, by {MIN_USERS} users with an earlier history. Ingest and merge newer logs, or train with an "
        "earlier --until."
    )

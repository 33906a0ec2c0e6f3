"""The counters that the head reads, for each pair of a user and a banner.

Those of the long history come from the cached vector. Those of the recent events are counted on the spot, exactly.
"""

from dataclasses import dataclass

import numpy as np

from longhist.model.counters import slopes, table, totals
from longhist.model.counters.population import CLICKS, Statistics
from longhist.model.counters.summary import Summary, shrunk
from longhist.model.counters.totals import MARKS, TOKEN_BITS, TOKEN_MASK, Doubles
from longhist.model.inputs.history import Ints
from longhist.model.inputs.keys import HASH_BITS, KINDS, kind_of
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import NO_GAP, Tokens
from longhist.model.manifest import TOTALS, TRAITS

LATEST_EVENTS = (20, 10, 5, 2, 1)
"""A user's totals are taken over all the recent events, and over each of these numbers of them."""
MINUTE = 60_000_000
NEVER_ENGAGED = 1.5
KEY_BITS = HASH_BITS + KINDS.bit_length()

LIKENESS_FEATURES, RECENT_KEY_FEATURES = 2, MARKS + 1
RECENT_USER_FEATURES = (MARKS + 1) * (1 + len(LATEST_EVENTS)) + RECENT_KEY_FEATURES + 2
PER_KEY = TRAITS + 1 + 2 * LIKENESS_FEATURES + table.FEATURES + RECENT_KEY_FEATURES
PER_USER = TOTALS + RECENT_USER_FEATURES + 4 * TRAITS
PER_BANNER = 2 * TRAITS + 1


@dataclass(frozen=True)
class Features:
    """A request's banners share most of their words and features, so each of a view's keys has only one row."""

    of_users: Floats
    of_banners: Floats
    of_keys: Floats
    view: Ints
    """For each row of `of_keys`, as is `kind`."""
    kind: Ints
    rows: Ints
    """Of `of_keys`: the first banner's keys of each kind in turn, then the second banner's, and so on."""
    bag_sizes: Ints
    """How many of those each banner has of each kind."""


class Recent:
    """The events in the windows of a runtime pass, indexed by key."""

    def __init__(self, statistics: Statistics, tokens: Tokens, reach: int) -> None:
        self._statistics, self._tokens, self._windows = statistics, tokens, tokens.windows(reach)
        items, keys = self._windows.items, statistics.keys
        self._marks, self._request = totals.marks(statistics, tokens, items), tokens.event[tokens.outputs]
        self._now = keys.times[self._request]
        item, entry = statistics.entries(event := tokens.event[items])
        key, item = np.append(keys.values[entry], keys.context[event]), np.append(item, np.arange(len(items)))
        self._places = np.sort(key << TOKEN_BITS | item)
        item = self._places & TOKEN_MASK
        self._so_far, self._times = totals.running(self._marks.take(item, 0)), np.append(0, keys.times[event[item]])
        engaged = totals.is_engagement(tokens, items)[item]
        self._last_engaged = np.maximum.accumulate(np.append(False, engaged) * np.arange(len(item) + 1))
        """For each number of places: how many there are up to the last engagement among them."""

    def of_keys(self, view: Ints, keys: Ints) -> Doubles:
        """Each key's totals in its view, and how long ago it was last engaged with."""
        start = self._places.searchsorted(keys << TOKEN_BITS | self._windows.start[view])
        stop = self._places.searchsorted(keys << TOKEN_BITS | self._windows.stop[view])
        features, seen = np.zeros((len(keys), RECENT_KEY_FEATURES)), np.flatnonzero(stop > start)
        start, stop, now = start[seen], stop[seen], self._now[view[seen]]
        features[seen, :-1] = totals.scaled(self._so_far[stop] - self._so_far[start], self._statistics)
        last = self._last_engaged[stop]
        features[seen, -1] = (last > start) * (_age(now - self._times[last]) - NEVER_ENGAGED)
        return features

    def of_users(self) -> Doubles:
        start, stop, so_far = self._windows.start, self._windows.stop, totals.running(self._marks)
        starts = np.maximum(start[:, None], stop[:, None] - (len(so_far), *LATEST_EVENTS))
        counts = (so_far[stop, None] - so_far[starts]).reshape(-1, MARKS)
        latest = totals.scaled(counts, self._statistics).reshape(len(stop), -1)
        times = np.append(self._statistics.keys.times[self._tokens.event[self._windows.items]], 0)
        spans = np.where(starts < stop[:, None], _age(self._now[:, None] - times[starts]), NEVER_ENGAGED)
        on_this_page = self.of_keys(np.arange(len(stop)), self._statistics.keys.context[self._request])
        gap = self._tokens.gap[self._tokens.outputs]
        return np.column_stack([latest, 2 * spans - 1, on_this_page, gap / 10 - 1, gap == NO_GAP])

    def slopes(self) -> tuple[Doubles, Doubles]:
        """Of the traits, and of the factors. A long history's factors have none, since they did not last."""
        ranges = self._statistics, self._tokens, self._windows.items, self._windows.start, self._windows.stop
        return slopes.fit(*ranges), slopes.of_factors(*ranges)

    def factors(self) -> Doubles:
        items, start, stop = self._windows.items, self._windows.start, self._windows.stop
        return shrunk(totals.factor_sums(self._statistics, self._tokens, items, start, stop))


def read(cached: Summary, recent: Recent | None, banners: Statistics, view: Ints) -> Features:
    """`view` has each banner's user. With no recent events, their features are zeros."""
    banner = np.arange(len(view)).repeat(np.diff(banners.keys.offsets))
    bag_sizes = np.bincount(banner * KINDS + kind_of(banners.keys.values), minlength=len(view) * KINDS)
    pairs, rows = np.unique(view[banner] << KEY_BITS | banners.keys.values, return_inverse=True)
    user, keys, population_rows = pairs >> KEY_BITS, pairs & (1 << KEY_BITS) - 1, np.empty_like(pairs)
    population_rows[rows] = banners.key_rows

    users = len(cached.totals)
    latest, of_factors = recent.slopes() if recent else (np.zeros(cached.slopes.shape), np.zeros(cached.factors.shape))
    traits, by_factors = banners.traits(banners.item_rows), _dots(of_factors, view, banners.factors(banners.item_rows))
    by_traits = (slopes.predict(fits, view, traits) for fits in (cached.slopes, latest))
    of_banner = np.column_stack([*by_traits, np.arcsinh(4 * by_factors)])
    of_users: list[Floats | Doubles] = [
        cached.totals,
        recent.of_users() if recent else np.zeros((users, RECENT_USER_FEATURES)),
        cached.slopes,
        latest,
    ]
    factors = banners.factors(population_rows)
    of_keys: list[Floats | Doubles] = [
        banners.traits(population_rows),
        np.log1p(banners.counts(population_rows)[:, CLICKS, None]) / 3 - 1,
        table.read(cached.tables, user, keys),
        _likeness(cached.factors, user, factors),
        recent.of_keys(user, keys) if recent else np.zeros((len(keys), RECENT_KEY_FEATURES)),
        _likeness(recent.factors(), user, factors) if recent else np.zeros((len(keys), LIKENESS_FEATURES)),
    ]
    of_user = np.concatenate(of_users, 1, dtype=np.float32)
    # By column: rows of a few numbers each are slow to copy.
    of_key = np.concatenate([part.T for part in of_keys], out=np.empty((PER_KEY, len(keys)), np.float32)).T
    return Features(of_user, of_banner, of_key, user, kind_of(keys), rows, bag_sizes)


def _likeness(of_users: Floats | Doubles, user: Ints, of_keys: Floats) -> Floats:
    """Between factors: how much users like this one engage with each key, with and without the user's own volume."""
    dots, lengths = _dots(of_users, user, of_keys), np.sqrt(np.vecdot(of_users, of_users))
    return np.array([np.arcsinh(dots), 4 * dots / (lengths + 0.01)[user]], np.float32).T


def _dots(of_users: Floats | Doubles, user: Ints, of_keys: Floats) -> Floats:
    users = of_users.astype(np.float32)
    return np.asarray(np.einsum("nf,nf->n", users if len(users) == 1 else users[user], of_keys))


def _age(micros: Ints) -> Doubles:
    """0 for now, and about 1.3 for a year ago."""
    return np.asarray(np.log1p(np.maximum(micros, 0) / MINUTE) / 10)

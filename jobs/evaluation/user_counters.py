"""The built-in baseline's user features: what a ranker's team would count by hand, as it stood when a request began.

A counter is taken over a window of the user's events, and over those of them that share something with the candidate.
"""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.jobs.evaluation.counting import count_before, hashes
from longhist.jobs.evaluation.item_counters import PRIOR_IMPRESSIONS
from longhist.model.inputs.history import HOUR, NEVER, TOKENS_PER_EVENT, Ints, Timelines
from longhist.model.manifest import Manifest

Floats = NDArray[np.float64]
Window = tuple[Ints, Ints]
"""For each impression, a range of rows."""

# Every user feature's name starts with one of these.
RECENT, LONG_TERM = "recent", "long-term"
SHORT_WINDOW_TOKENS = (20, 6)
COUNTED_ITEM_FEATURES = 4
COUNTED_WORDS = 16
PRIOR_ENGAGEMENTS = 10


def user_counters(timelines: Timelines, manifest: Manifest, rows: Ints, cutoffs: Ints, rates: Floats) -> pd.DataFrame:
    """For the impressions at `rows`. `rates` has, for each event, its ad's click rate among all users."""
    owner, tokens = timelines.owner[rows], timelines.tokens(manifest.surfaces)
    first, token_starts = timelines.offsets[owner], np.r_[0, np.cumsum(tokens)]
    now = _first_row_from(timelines, owner, cutoffs)
    before_lag = _first_row_from(timelines, owner, cutoffs - manifest.lag // timedelta(microseconds=1))

    def latest(count: int) -> Window:
        return np.maximum(first, np.searchsorted(token_starts, token_starts[now] - count)), now

    windows = {RECENT: latest(manifest.variant.recent_tokens), LONG_TERM: (first, before_lag)}
    short_windows = {f"{RECENT} {count} tokens": latest(count) for count in SHORT_WINDOW_TOKENS}
    counter = _Counter(timelines, tokens, rates, rows)
    every_row = np.arange(len(tokens))
    columns = counter.count("all", every_row, np.zeros_like(every_row), windows | short_windows)
    for name, event, key in _attributes(timelines.events):
        columns |= counter.count(f"same {name}", event, key, windows)
    since_last = (cutoffs - timelines.times[now - 1]) / HOUR
    columns[f"{RECENT}: hours since the last event"] = np.where(now > first, since_last, -1)
    return pd.DataFrame(columns, dtype=np.float32)


class _Counter:
    def __init__(self, timelines: Timelines, tokens: Ints, rates: Floats, rows: Ints) -> None:
        is_ad, is_organic = tokens == TOKENS_PER_EVENT["ads"], tokens == TOKENS_PER_EVENT["organic"]
        self._marks = np.stack([is_ad, is_organic, np.where(is_ad, rates, 0)], axis=1)
        self._click_row = _click_rows(timelines)
        clicks = np.bincount(self._click_row[self._click_row >= 0], minlength=len(tokens))
        self._engaged_before = np.r_[0, np.cumsum(clicks + is_organic)]
        self._impression = np.full(len(tokens), -1)
        self._impression[rows] = np.arange(len(rows))
        self._impressions = len(rows)

    def count(self, name: str, event: Ints, key: Ints, windows: dict[str, Window]) -> dict[str, Floats]:
        """Row `event[i]` has `key[i]`. An impression with several keys, such as words, gets their mean."""
        group = key * (len(self._marks) + 1)
        clicked = self._click_row[event] >= 0
        shown_sums = _RangeSums(group + event, self._marks[event])
        click_sums = _RangeSums((group + self._click_row[event])[clicked], np.ones((clicked.sum(), 1)))

        asked = self._impression[event] >= 0
        group, impression = group[asked], self._impression[event[asked]]
        keys_each = np.bincount(impression, minlength=self._impressions).clip(1)
        columns = {}
        for window, (starts, stops) in windows.items():
            start, stop = starts[impression], stops[impression]
            shown, organic, expected_clicks = shown_sums.between(group + start, group + stop).T
            (clicks,) = click_sums.between(group + start, group + stop).T
            all_engaged = self._engaged_before[stop] - self._engaged_before[start]
            counters = {
                "impressions": shown,
                "click rate": (clicks + 1) / (shown + 2),
                "clicks above expected": (clicks - expected_clicks) / (shown + PRIOR_IMPRESSIONS),
                "engagements": clicks + organic,
                "share of engagements": (clicks + organic) / (all_engaged + PRIOR_ENGAGEMENTS),
            }
            for counter, values in counters.items():
                columns[f"{window}, {name}: {counter}"] = np.bincount(impression, values, self._impressions) / keys_each
        return columns


class _RangeSums:
    """Sums of the `values` whose `places` lie in a range."""

    def __init__(self, places: Ints, values: Floats) -> None:
        order = np.argsort(places, kind="stable")
        self._places = places[order]
        self._totals = np.concatenate([np.zeros((1, values.shape[1])), np.cumsum(values[order], axis=0)])

    def between(self, start: Ints, stop: Ints) -> Floats:
        low, high = np.searchsorted(self._places, start), np.searchsorted(self._places, stop)
        # Rounded, or the error of a running total would carry a trace of other users' later labels.
        return np.asarray((self._totals[high] - self._totals[low]).round(6) + 0.0)


def _attributes(events: pa.Table) -> Iterator[tuple[str, Ints, Ints]]:
    """What an event can share with a candidate: a name, the rows that have a value, and codes for those values."""
    single = {name: events[name] for name in ("surface", "page", "item_id", "text")}
    for name, column in single.items():
        rows = np.flatnonzero(pc.is_valid(column))
        yield name.removesuffix("_id"), rows, _codes(column.take(rows))
    for index in range(COUNTED_ITEM_FEATURES):
        yield f"feature {index + 1}", *_elements(pc.list_slice(events["item_features"], index, index + 1))
    texts = events["text"].combine_chunks().dictionary_encode()
    words = pc.split_pattern_regex(pc.utf8_lower(texts.dictionary), r"[^\pL\pN]+")
    yield "words", *_elements(pa.chunked_array([pc.list_slice(words, 0, COUNTED_WORDS).take(texts.indices)]))


def _elements(lists: pa.ChunkedArray) -> tuple[Ints, Ints]:
    rows = np.repeat(np.arange(len(lists)), np.asarray(pc.fill_null(pc.list_value_length(lists), 0)))
    return rows, _codes(pc.list_flatten(lists))


def _codes(text: pa.ChunkedArray) -> Ints:
    return np.asarray(pd.factorize(hashes(text))[0], np.int64)


def _first_row_from(timelines: Timelines, owner: Ints, times: Ints) -> Ints:
    return np.asarray(timelines.offsets[owner] + count_before(timelines.owner, timelines.times, owner, times))


def _click_rows(timelines: Timelines) -> Ints:
    """The row at which each event's click counts, or -1: its own, or for a late click the last one before it came."""
    clicked, click_rows = np.flatnonzero(timelines.click_times != NEVER), np.full(len(timelines.times), -1)
    last = _first_row_from(timelines, timelines.owner[clicked], timelines.click_times[clicked] + 1) - 1
    click_rows[clicked] = np.where(timelines.times[last] == timelines.times[clicked], clicked, last)
    return click_rows

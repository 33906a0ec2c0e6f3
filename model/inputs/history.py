"""What a user had done by a given time. Training, batch inference and the ranker all ask here.

Times in arrays are microseconds since 1970, UTC.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Ints = NDArray[np.int64]

TIME = pa.timestamp("us", "UTC")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
HOUR = 3_600_000_000
NEVER = np.iinfo(np.int64).max
TOKENS_PER_EVENT = {"ads": 2, "organic": 1}
WITHIN = " within "  # no real id starts with a space

EVENT_SCHEMA = pa.schema(
    {
        "user": pa.string(),
        "timestamp": TIME,
        "surface": pa.string(),
        "event_id": pa.string(),
        "request_id": pa.string(),
        "query": pa.string(),
        "page": pa.string(),
        "device": pa.string(),
        "context_features": pa.list_(pa.string()),
        "item_id": pa.string(),
        "text": pa.string(),
        "position": pa.int32(),
        "item_features": pa.list_(pa.string()),
        "text_embedding": pa.list_(pa.float32()),
        "clicked_at": TIME,  # null where the event is not clicked; never before `timestamp`
    }
)

# Events of one instant go in this order. It must not depend on clicks, and the ranker must be able to work it out.
TIE_BREAKERS = (
    *("surface", "request_id", "position", "item_id", "event_id", "text", "query", "page", "device"),
    *("context_features", "item_features", "text_embedding"),
)


def to_micros(time: datetime) -> int:
    return (time - EPOCH) // timedelta(microseconds=1)


def from_micros(micros: int) -> datetime:
    return EPOCH + timedelta(microseconds=int(micros))


def micros_of(times: pa.Array | pa.ChunkedArray) -> Ints:
    """A column of times as integers, with `NEVER` for null."""
    return np.asarray(pc.fill_null(times.cast(pa.int64()), NEVER))


@dataclass(frozen=True)
class Timelines:
    """Some users' events, end to end and oldest first. User `i` has rows `offsets[i]:offsets[i + 1]`, perhaps none."""

    users: pa.Array
    events: pa.Table
    offsets: Ints

    @classmethod
    def from_events(cls, events: pa.Table) -> Self:
        """Put distinct events in order. Users come in the order of their first row."""
        owners = events["user"].combine_chunks().dictionary_encode()
        owner = np.asarray(owners.indices, np.int64)
        lengths = np.bincount(owner, minlength=len(owners.dictionary))
        return cls(owners.dictionary, events.take(_order(events, owner)).combine_chunks(), _offsets(lengths))

    def __len__(self) -> int:
        return len(self.users)

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def owner(self) -> Ints:
        """For each row, the index of its user."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def times(self) -> Ints:
        return micros_of(self.events["timestamp"])

    @cached_property
    def click_times(self) -> Ints:
        return micros_of(self.events["clicked_at"])

    def before(self, cutoff: int | Ints) -> Self:
        """The histories at a cutoff, or at one cutoff per user: a click at or after it has not happened."""
        limit = np.broadcast_to(cutoff, len(self))[self.owner]
        return self.unclicked(self.click_times >= limit).keep(self.times < limit)

    def unclicked(self, rows: NDArray[np.bool_]) -> Self:
        return type(self)(self.users, _with_clicks(self.events, np.where(rows, NEVER, self.click_times)), self.offsets)

    def newest(self, surfaces: Mapping[str, str], max_tokens: int) -> Self:
        """What an encoder takes: the newest whole events that fit, of the surfaces that it knows."""
        tokens = self.tokens(surfaces)
        earlier = _offsets(tokens)
        from_here_on = earlier[self.offsets[1:]][self.owner] - earlier[:-1]
        return self.keep((tokens > 0) & (from_here_on <= max_tokens))

    def tokens(self, surfaces: Mapping[str, str]) -> Ints:
        """Tokens in each row, given each surface's kind. An unknown surface has none."""
        sizes = np.array([*(TOKENS_PER_EVENT[kind] for kind in surfaces.values()), 0], np.int64)
        index = pc.index_in(self.events["surface"], pa.array(list(surfaces), pa.string()))
        return sizes[np.asarray(pc.fill_null(index, len(surfaces)), np.int64)]

    def engagements(self, surfaces: Mapping[str, str]) -> NDArray[np.bool_]:
        """Which rows are an organic event, or an ad that was clicked."""
        return np.asarray((self.tokens(surfaces) == TOKENS_PER_EVENT["organic"]) | (self.click_times != NEVER))

    def total(self, per_row: NDArray[np.integer] | NDArray[np.bool_]) -> Ints:
        """Each user's sum, modulo 2**64."""
        return np.diff(_offsets(per_row)[self.offsets])

    def keep(self, rows: NDArray[np.bool_]) -> Self:
        """The same users, with only some of their events."""
        return self if rows.all() else type(self)(self.users, self.events.filter(rows), _offsets(rows)[self.offsets])

    def between(self, start: int, stop: int) -> Self:
        """The same users, with only this range of the rows."""
        return type(self)(self.users, self.events[start:stop], self.offsets.clip(start, stop) - start)

    def including(self, users: pa.Array | pa.ChunkedArray) -> Self:
        """With those of `users` who are not here added at the end, with no events."""
        more = pc.unique(users.filter(pc.invert(pc.is_in(users, self.users))))
        offsets = np.pad(self.offsets, (0, len(more)), mode="edge")
        return type(self)(pa.concat_arrays([self.users, more]), self.events, offsets)

    def take(self, users: Ints) -> Self:
        """Some of the users, by index, in any order and with any repeats."""
        lengths = self.lengths[users]
        offsets = _offsets(lengths)
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[users] - offsets[:-1], lengths)
        return type(self)(self.users.take(users), self.events.take(rows), offsets)


def click_within(window: timedelta) -> str:
    """The `impression_id` of a click that names only its item: it is on the latest impression of that in `window`."""
    return f"{WITHIN}{window // timedelta(microseconds=1)}"


def resolve(copies: pa.Table, ads_surfaces: Collection[str]) -> Timelines:
    """Timelines from rows as logs delivered them, in any order and with any repeats.

    Beside the event columns, a row has a `key` that its user's copies of one event share, a hash of its `content`,
    and an `impression_id` if it is a click that was logged apart.
    """
    copies = earliest_copies(copies)
    apart = pc.is_valid(copies["impression_id"])
    timelines = Timelines.from_events(copies.filter(pc.invert(apart)).select([*EVENT_SCHEMA.names, "content"]))
    on_ads, click_rows = _on_ads(timelines.events, ads_surfaces), copies.filter(apart)
    clicks = timelines.click_times.copy()
    click, impression = _link_clicks(timelines.events, on_ads, click_rows)
    np.minimum.at(clicks, impression, micros_of(click_rows["timestamp"])[click])
    # Clocks disagree, so a click may be stamped before its impression.
    clicks = np.where(on_ads, np.maximum(clicks, timelines.times), NEVER)
    return Timelines(timelines.users, _with_clicks(timelines.events, clicks), timelines.offsets)


def count_unlinked_clicks(copies: pa.Table, ads_surfaces: Collection[str]) -> int:
    """Clicks that were logged apart, and that `resolve` finds no impression for."""
    copies = earliest_copies(copies)
    apart = pc.is_valid(copies["impression_id"])
    events, click_rows = copies.filter(pc.invert(apart)), copies.filter(apart)
    linked, _ = _link_clicks(events, _on_ads(events, ads_surfaces), click_rows)
    return len(click_rows) - len(np.unique(linked))


def earliest_copies(copies: pa.Table, within: str | None = None) -> pa.Table:
    """For each user and key (and value of `within`), the earliest copy, with the earliest click on any copy."""
    keys = np.asarray(copies["key"])
    by_key = np.argsort(keys)
    rows = by_key[_in_runs(np.diff(keys[by_key]) == 0)]
    if not len(rows):
        return copies
    group = [_codes(copies[name].take(rows)) for name in ("user", "key", within) if name]
    order = np.lexsort([np.asarray(copies["content"])[rows], micros_of(copies["timestamp"])[rows], *group])
    starts = np.flatnonzero(np.r_[True, np.any([np.diff(codes[order]) != 0 for codes in group], axis=0)])
    rows = rows[order]
    clicks, kept = micros_of(copies["clicked_at"]).copy(), np.ones(len(copies), bool)
    clicks[rows[starts]] = np.minimum.reduceat(clicks[rows], starts)
    kept[np.delete(rows, starts)] = False
    return _with_clicks(copies, clicks).filter(kept)


def _with_clicks(events: pa.Table, clicks: Ints) -> pa.Table:
    clicked_at = pa.array(clicks, TIME, mask=clicks == NEVER)
    return events.set_column(events.column_names.index("clicked_at"), "clicked_at", clicked_at)


def _in_runs(same_as_next: NDArray[np.bool_]) -> Ints:
    """The indices of all that equal a neighbour."""
    return np.flatnonzero(np.r_[same_as_next, False] | np.r_[False, same_as_next])


def _on_ads(events: pa.Table, ads_surfaces: Collection[str]) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(events["surface"], pa.array(list(ads_surfaces), pa.string())))


def _link_clicks(events: pa.Table, on_ads: NDArray[np.bool_], clicks: pa.Table) -> Ints:
    """Two rows of indices: of a click, and of the event that it is on. A click that names a surface stays on it."""
    pairs = [np.empty((2, 0), np.int64)]
    if len(clicks) and on_ads.any():
        shown = events.append_column("event", pa.array(np.arange(len(events))))
        shown = shown.select(["user", "timestamp", "surface", "event_id", "item_id", "event"]).filter(on_ads)
        clicks = clicks.append_column("click", pa.array(np.arange(len(clicks))))
        by_item, has_surface = pc.starts_with(pc.field("impression_id"), WITHIN), pc.field("surface").is_valid()
        for some, same in ((has_surface, ["user", "surface"]), (~has_surface, ["user"])):
            if len(named := clicks.filter(some & ~by_item)):
                left = named.select([*same, "impression_id", "click"])
                found = left.join(shown, [*same, "impression_id"], [*same, "event_id"], "inner", use_threads=False)
                pairs.append(np.array([found["click"], found["event"]], np.int64))
            if len(unnamed := clicks.filter(some & by_item)):
                pairs.append(_latest_impressions(shown, unnamed, [*same, "item_id"]))
    return np.concatenate(pairs, axis=1)


def _latest_impressions(shown: pa.Table, clicks: pa.Table, same: list[str]) -> Ints:
    """For each click, the last of `shown` that has the `same` values and is no later, if that is within its window."""
    shown = shown.filter(pc.is_in(shown["item_id"], clicks["item_id"]))
    both = pa.concat_tables([rows.select([*same, "timestamp"]) for rows in (shown, clicks)])
    groups, times = np.array([_codes(both[name]) for name in same]), micros_of(both["timestamp"])
    order = np.lexsort([times, *groups])  # it is stable, so at one instant impressions keep their order, then clicks
    is_click = order >= len(shown)
    last_shown = np.maximum.accumulate(np.where(is_click, -1, np.arange(len(order))))
    follows = is_click & (last_shown >= 0)
    click, impression = order[follows], order[last_shown[follows]]
    windows = np.asarray(pc.utf8_slice_codeunits(clicks["impression_id"], len(WITHIN)).cast(pa.int64()))
    in_time = times[click] - times[impression] <= windows[click - len(shown)]
    linked = in_time & (groups[:, click] == groups[:, impression]).all(axis=0)
    return np.array(
        [clicks["click"].take(click[linked] - len(shown)), shown["event"].take(impression[linked])], np.int64
    )


def _order(events: pa.Table, owner: Ints) -> Ints:
    times = micros_of(events["timestamp"])
    order = np.lexsort([times, owner])
    tied = _in_runs((np.diff(owner[order]) == 0) & (np.diff(times[order]) == 0))
    if len(tied):
        rows = order[tied]
        keys = {"owner": owner[rows], "time": times[rows]}
        keys |= {name: _sortable(events[name].take(rows)) for name in TIE_BREAKERS}
        order[tied] = rows[np.asarray(pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys]))]
    return order


def _sortable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(column.cast(pa.list_(pa.string())), "\0") if pa.types.is_list(column.type) else column


def _codes(column: pa.ChunkedArray) -> Ints:
    integers = column if pa.types.is_integer(column.type) else column.combine_chunks().dictionary_encode().indices
    return np.asarray(integers, np.int64)


def _offsets(sizes: NDArray[np.integer] | NDArray[np.bool_]) -> Ints:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets

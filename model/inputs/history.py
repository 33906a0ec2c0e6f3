"""What a user had done by a given time. Training, batch inference and the ranker all ask here.

Times in arrays are microseconds since 1970, UTC.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.model.inputs.ragged import offsets_of, ranges, spans, stable_order

Ints = NDArray[np.int64]

TIME = pa.timestamp("us", "UTC")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
HOUR = 3_600_000_000
NEVER = np.iinfo(np.int64).max
_NEVER = pa.scalar(NEVER)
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
RESOLVED_COLUMNS = (*EVENT_SCHEMA.names, "content")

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
    filled = pc.coalesce(times.cast(pa.int64()), _NEVER) if times.null_count else times
    return np.asarray(filled.to_numpy(), np.int64)


@dataclass(frozen=True)
class Timelines:
    """Some users' events, end to end and oldest first. User `i` has rows `offsets[i]:offsets[i + 1]`, perhaps none."""

    users: pa.Array
    events: pa.Table
    offsets: Ints

    @classmethod
    def from_events(cls, events: pa.Table) -> Self:
        """Put distinct events in order. Users come in the order of their first row."""
        users, order, offsets = _in_order(events, np.arange(len(events)))
        return cls(users, events.take(order).combine_chunks(), offsets)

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
        earlier = offsets_of(tokens)
        from_here_on = earlier[self.offsets[1:]][self.owner] - earlier[:-1]
        return self.keep((tokens > 0) & (from_here_on <= max_tokens))

    def tokens(self, surfaces: Mapping[str, str]) -> Ints:
        """Tokens in each row, given each surface's kind. An unknown surface has none."""
        return looked_up(self.events["surface"], {name: TOKENS_PER_EVENT[kind] for name, kind in surfaces.items()})

    def engagements(self, surfaces: Mapping[str, str]) -> NDArray[np.bool_]:
        """Which rows are an organic event, or an ad that was clicked."""
        return np.asarray((self.tokens(surfaces) == TOKENS_PER_EVENT["organic"]) | (self.click_times != NEVER))

    def total(self, per_row: NDArray[np.integer] | NDArray[np.bool_]) -> Ints:
        """Each user's sum, modulo 2**64."""
        return np.diff(offsets_of(per_row)[self.offsets])

    def keep(self, rows: NDArray[np.bool_]) -> Self:
        """The same users, with only some of their events."""
        return self if rows.all() else type(self)(self.users, self.events.filter(rows), offsets_of(rows)[self.offsets])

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
        rows = ranges(self.offsets[users], lengths)
        is_one_run = len(rows) and (rows[1:] - rows[:-1] == 1).all()
        events = self.events.slice(rows[0], len(rows)) if is_one_run else self.events.take(rows)
        return type(self)(self.users.take(users), events, offsets_of(lengths))


def click_within(window: timedelta) -> str:
    """The `impression_id` of a click that names only its item: it is on the latest impression of that in `window`."""
    return f"{WITHIN}{window // timedelta(microseconds=1)}"


def resolve(copies: pa.Table, ads_surfaces: Collection[str], columns: Sequence[str] = RESOLVED_COLUMNS) -> Timelines:
    """Timelines from rows as logs delivered them, in any order and with any repeats.

    Beside the event columns, a row has a `key` that its user's copies of one event share, a hash of its `content`,
    and an `impression_id` if it is a click that was logged apart. The timelines have only `columns`.
    """
    is_earliest, clicks = _earliest(copies)
    is_click, on_ads, times = (
        _is_valid(copies["impression_id"]),
        _on_ads(copies, ads_surfaces),
        micros_of(copies["timestamp"]),
    )
    users, order, offsets = _in_order(copies, np.flatnonzero(is_earliest & ~is_click))
    click, impression = _link_clicks(copies, order[on_ads[order]], np.flatnonzero(is_earliest & is_click))
    np.minimum.at(clicks, impression, times[click])
    # Clocks disagree, so a click may be stamped before its impression.
    clicks = np.where(on_ads, np.maximum(clicks, times), NEVER)
    events = _with_clicks(copies.select(columns), clicks)
    return Timelines(users, events.take(order).combine_chunks(), offsets)


def count_unlinked_clicks(copies: pa.Table, ads_surfaces: Collection[str]) -> int:
    """Clicks that were logged apart, and that `resolve` finds no impression for."""
    is_earliest, is_click = _earliest(copies)[0], _is_valid(copies["impression_id"])
    shown, clicks = is_earliest & ~is_click & _on_ads(copies, ads_surfaces), np.flatnonzero(is_earliest & is_click)
    linked, _ = _link_clicks(copies, np.flatnonzero(shown), clicks)
    return len(clicks) - len(np.unique(linked))


def earliest_copies(copies: pa.Table, within: str | None = None) -> pa.Table:
    """For each user and key (and value of `within`), the earliest copy, with the earliest click on any copy."""
    is_earliest, clicks = _earliest(copies, within)
    return copies if is_earliest.all() else _with_clicks(copies, clicks).filter(is_earliest)


def _earliest(copies: pa.Table, within: str | None = None) -> tuple[NDArray[np.bool_], Ints]:
    """Which rows are the earliest copy of their event, and for those the earliest click on any copy."""
    is_earliest, clicks = np.ones(len(copies), bool), micros_of(copies["clicked_at"]).copy()
    keys = copies["key"].to_numpy()
    by_key = keys.argsort()
    rows = by_key[_in_runs(_repeats(keys[by_key]))]
    if len(rows):
        group = np.array([keys[rows], *(_codes(copies[name].take(rows)) for name in ("user", within) if name)])
        order = np.lexsort([copies["content"].to_numpy()[rows], micros_of(copies["timestamp"])[rows], *group])
        rows, starts = rows[order], np.flatnonzero(np.append(True, ~_repeats(group[:, order]).all(axis=0)))
        is_earliest[rows], is_earliest[rows[starts]] = False, True
        clicks[rows[starts]] = np.minimum.reduceat(clicks[rows], starts)
    return is_earliest, clicks


def _in_order(events: pa.Table, rows: Ints) -> tuple[pa.Array, Ints, Ints]:
    """The users of some rows, the rows user by user and oldest first, and where each user's start."""
    owners = events["user"].take(rows).combine_chunks().dictionary_encode()
    owner, times = owners.indices.to_numpy(), micros_of(events["timestamp"])[rows]
    by_time = stable_order(times - times.min(initial=NEVER))
    by_time = by_time[stable_order(owner[by_time].astype(np.int64))]
    order, is_tied = rows[by_time], _repeats(owner[by_time]) & _repeats(times[by_time])
    instant, positions = offsets_of(~is_tied), events["position"].to_numpy()
    # Most ties are a request's impressions, which their positions set apart. Only the rest need every column.
    for names in (TIE_BREAKERS[: TIE_BREAKERS.index("position") + 1], TIE_BREAKERS):
        if not len(tied := _in_runs(is_tied)):
            break
        columns = events.select(names).take(order[tied]).columns
        keys = pa.Table.from_arrays([instant[tied], *map(_sortable, columns)], ["instant", *names])
        order[tied] = order[tied[pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])]]
        position = positions[order]
        is_tied &= _repeats(position) | np.isnan(position[1:])
    return owners.dictionary, order, offsets_of(np.bincount(owner, minlength=len(owners.dictionary)))


def _link_clicks(copies: pa.Table, shown: Ints, clicks: Ints) -> Ints:
    """Two rows of indices: of a click, and of the event that it is on. A click that names a surface stays on it."""
    pairs = [np.empty((2, 0), np.int64)]
    if len(shown) and len(clicks):
        by_item = np.asarray(pc.starts_with(copies["impression_id"].take(clicks), WITHIN))
        if not by_item.all():
            pairs.append(_named_impressions(copies, shown, clicks[~by_item]))
        has_surface = _is_valid(copies["surface"])[clicks]
        for some, same in ((has_surface, ["user", "surface"]), (~has_surface, ["user"])):
            if len(unnamed := clicks[some & by_item]):
                pairs.append(_latest_impressions(copies, shown, unnamed, [*same, "item_id"]))
    return np.concatenate(pairs, axis=1)


def _named_impressions(copies: pa.Table, shown: Ints, clicks: Ints) -> Ints:
    """For each click, those of `shown` that are its user's and have the id that it names."""
    named = copies["impression_id"].take(clicks)
    ids = pc.index_in(copies["event_id"], named).to_numpy()[shown]  # NaN where no click names it
    shown, ids = shown[ids >= 0], ids[ids >= 0].astype(np.int64)
    rows = np.concatenate([shown, clicks])
    user, surface = (_codes(copies[name].take(rows)) for name in ("user", "surface"))
    groups = np.concatenate([ids, pc.index_in(named, named).to_numpy()]) * len(rows) + user
    by_group = groups[: len(shown)].argsort()
    shown_groups, click_groups = groups[by_group], groups[len(shown) :]
    click, place = spans(shown_groups.searchsorted(click_groups), shown_groups.searchsorted(click_groups, "right"))
    click, impression = len(shown) + click, by_group[place]
    linked = (surface[click] == surface[impression]) | ~_is_valid(copies["surface"])[rows[click]]
    return np.array([rows[click[linked]], rows[impression[linked]]])


def _latest_impressions(copies: pa.Table, shown: Ints, clicks: Ints, same: list[str]) -> Ints:
    """For each click, the last of `shown` that has the `same` values and is no later, if that is within its window."""
    shown = shown[np.asarray(pc.is_in(copies["item_id"], copies["item_id"].take(clicks)))[shown]]
    rows = np.concatenate([shown, clicks])
    groups, times = np.array([_codes(copies[name].take(rows)) for name in same]), micros_of(copies["timestamp"])[rows]
    order = np.lexsort([times, *groups])  # it is stable, so at one instant impressions keep their order, then clicks
    is_click = order >= len(shown)
    last_shown = np.maximum.accumulate(np.where(is_click, -1, np.arange(len(order))))
    follows = is_click & (last_shown >= 0)
    click, impression = order[follows], order[last_shown[follows]]
    windows = np.asarray(pc.utf8_slice_codeunits(copies["impression_id"].take(clicks), len(WITHIN)).cast(pa.int64()))
    in_time = times[click] - times[impression] <= windows[click - len(shown)]
    linked = in_time & (groups[:, click] == groups[:, impression]).all(axis=0)
    return np.array([rows[click[linked]], rows[impression[linked]]])


def _with_clicks(events: pa.Table, clicks: Ints) -> pa.Table:
    clicked_at = pa.array(clicks, TIME, mask=clicks == NEVER)
    return events.set_column(events.column_names.index("clicked_at"), "clicked_at", clicked_at)


def _repeats(values: NDArray[np.number]) -> NDArray[np.bool_]:
    """For each but the last, whether the next is the same."""
    return np.asarray(values[..., 1:] == values[..., :-1])


def _in_runs(same_as_next: NDArray[np.bool_]) -> Ints:
    """The indices of all that equal a neighbour."""
    in_a_run = np.append(same_as_next, False)
    in_a_run[1:] |= same_as_next
    return np.flatnonzero(in_a_run)


def _on_ads(events: pa.Table, ads_surfaces: Collection[str]) -> NDArray[np.bool_]:
    return looked_up(events["surface"], dict.fromkeys(ads_surfaces, 1)) > 0


def looked_up(strings: pa.ChunkedArray, values: Mapping[str, int]) -> Ints:
    """Each string's value, or 0 where it has none."""
    coded = strings.combine_chunks()
    coded = coded if pa.types.is_dictionary(coded.type) else coded.dictionary_encode(null_encoding="encode")
    found = np.array([values.get(name, 0) for name in coded.dictionary.to_pylist()], np.int64)
    return np.asarray(found.take(coded.indices.to_numpy()))


def _is_valid(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    return np.asarray(column.is_valid().to_numpy())


def _sortable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(column.cast(pa.list_(pa.string())), "\0") if pa.types.is_list(column.type) else column


def _codes(column: pa.ChunkedArray) -> Ints:
    """A number for each distinct value, null included."""
    integers = (
        column if pa.types.is_integer(column.type) else column.combine_chunks().dictionary_encode("encode").indices
    )
    return np.asarray(integers, np.int64)

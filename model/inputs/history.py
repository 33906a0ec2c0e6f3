"""What a user had done by a given time. Training, batch inference and the ranker all ask here.

Times in arrays are microseconds since 1970, UTC.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.model.inputs.ragged import offsets_of, ranges, stable_order

Ints = NDArray[np.int64]

TIME = pa.timestamp("us", "UTC")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
HOUR = 3_600_000_000
NEVER = np.iinfo(np.int64).max
_NEVER = pa.scalar(NEVER)
TOKENS_PER_EVENT = {"ads": 2, "organic": 1}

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
        users, order, offsets = in_order(events, np.arange(len(events)))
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
        return type(self)(self.users, with_clicks(self.events, np.where(rows, NEVER, self.click_times)), self.offsets)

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


def in_order(events: pa.Table, rows: Ints) -> tuple[pa.Array, Ints, Ints]:
    """The users of some rows, the rows user by user and oldest first, and where each user's start."""
    owners = events["user"].take(rows).combine_chunks().dictionary_encode()
    owner, times = owners.indices.to_numpy(), micros_of(events["timestamp"])[rows]
    by_time = stable_order(times - times.min(initial=NEVER))
    by_time = by_time[stable_order(owner[by_time].astype(np.int64))]
    order, is_tied = rows[by_time], same_as_next(owner[by_time]) & same_as_next(times[by_time])
    instant, positions = offsets_of(~is_tied), events["position"].to_numpy()
    # Most ties are a request's impressions, which their positions set apart. Only the rest need every column.
    for names in (TIE_BREAKERS[: TIE_BREAKERS.index("position") + 1], TIE_BREAKERS):
        if not len(tied := in_runs(is_tied)):
            break
        columns = events.select(names).take(order[tied]).columns
        keys = pa.Table.from_arrays([instant[tied], *map(_sortable, columns)], ["instant", *names])
        order[tied] = order[tied[pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])]]
        position = positions[order]
        is_tied &= same_as_next(position) | np.isnan(position[1:])
    return owners.dictionary, order, offsets_of(np.bincount(owner, minlength=len(owners.dictionary)))


def with_clicks(events: pa.Table, clicks: Ints) -> pa.Table:
    clicked_at = pa.array(clicks, TIME, mask=clicks == NEVER)
    return events.set_column(events.column_names.index("clicked_at"), "clicked_at", clicked_at)


def same_as_next(values: NDArray[np.number]) -> NDArray[np.bool_]:
    """For each but the last, whether the next is the same."""
    return np.asarray(values[..., 1:] == values[..., :-1])


def in_runs(is_same: NDArray[np.bool_]) -> Ints:
    """The indices of all that equal a neighbour."""
    in_a_run = np.append(is_same, False)
    in_a_run[1:] |= is_same
    return np.flatnonzero(in_a_run)


def looked_up(strings: pa.ChunkedArray, values: Mapping[str, int]) -> Ints:
    """Each string's value, or 0 where it has none."""
    coded = strings.combine_chunks()
    coded = coded if pa.types.is_dictionary(coded.type) else coded.dictionary_encode(null_encoding="encode")
    found = np.array([values.get(name, 0) for name in coded.dictionary.to_pylist()], np.int64)
    return np.asarray(found.take(coded.indices.to_numpy()))


def _sortable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(column.cast(pa.list_(pa.string())), "\0") if pa.types.is_list(column.type) else column

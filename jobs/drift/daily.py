"""A sample of the users' events, summed up for each surface and UTC day."""

import zlib
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.model.inputs.history import EPOCH, EVENT_SCHEMA, HOUR, NEVER, Timelines, to_micros

SAMPLED_ROWS = 1_000_000
MAX_EVENTS_PER_USER_AND_DAY = 200
"""Or one bot in the sample would decide the day."""
COLUMNS = (
    *("request_id", "query", "page", "device", "context_features"),
    *("item_id", "text", "position", "item_features", "text_embedding"),
)


@dataclass(frozen=True)
class Day:
    events: int  # in the sample, as are the users
    users: int
    measures: dict[str, float]


@dataclass(frozen=True)
class Events:
    """`table` has the `surface`, `day`, `user`, `item` (a hash) and `clicked` of each, and which `COLUMNS` are null."""

    table: pa.Table
    share: float  # of all users

    @classmethod
    def sample(cls, pinned: PinnedTimelines, before: datetime, at_most: float = 1) -> Self:
        """The users with the lowest slots, so that a smaller sample is part of a larger one."""
        share = min(at_most, SAMPLED_ROWS / max(pinned.rows, 1))
        nobody = Timelines.from_events(EVENT_SCHEMA.empty_table())
        chunks = pinned.scan([(0, round(share * slots.SLOTS))])
        tables = [_describe(chunk, before) for chunk in chain([nobody], chunks)]
        return cls(pa.concat_tables(tables), share)

    def items(self) -> NDArray[np.uint32]:
        return np.unique(np.asarray(self.table["item"].drop_null(), np.uint32))

    def days(self, seen_items: NDArray[np.uint32] | None = None) -> dict[str, dict[date, Day]]:
        """By surface. An item is unseen if `seen_items` lacks it; without those, on the first day that it appears."""
        table, keys = self.table, ["surface", "day"]
        if seen_items is None:
            first = table.group_by("item").aggregate([("day", "min")])
            unseen = pc.equal(table["day"], first["day_min"].take(pc.index_in(table["item"], first["item"])))
        else:
            unseen = pc.invert(pc.is_in(table["item"], pa.array(seen_items)))
        table = table.append_column("unseen", pc.and_(unseen, table["item"].is_valid()))
        means = [(name, "mean") for name in ("clicked", "unseen", *COLUMNS)]
        totals = table.group_by(keys).aggregate([([], "count_all"), ("user", "count_distinct"), *means])
        by_item = table.filter(table["item"].is_valid()).group_by([*keys, "item"]).aggregate([([], "count_all")])
        totals = totals.join(by_item.group_by(keys).aggregate([("count_all", "max")]), keys).sort_by("day")

        days: dict[str, dict[date, Day]] = {}
        for row in totals.to_pylist():
            measures = {
                "volume": row["count_all"] / self.share,
                "click_rate": row["clicked_mean"],
                "unseen_items": row["unseen_mean"],
                "top_item": (row["count_all_max"] or 0) / row["count_all"],
                **{f"null_{name}": row[f"{name}_mean"] for name in COLUMNS},
            }
            day = EPOCH.date() + timedelta(days=row["day"])
            days.setdefault(row["surface"], {})[day] = Day(row["count_all"], row["user_count_distinct"], measures)
        return days


def _describe(timelines: Timelines, before: datetime) -> pa.Table:
    events, day, row = timelines.events, timelines.times // (24 * HOUR), np.arange(len(timelines.events))
    starts_day = (np.diff(day, prepend=-1) != 0) | (np.diff(timelines.owner, prepend=-1) != 0)
    earlier_that_day = row - np.maximum.accumulate(np.where(starts_day, row, 0))
    items = events["item_id"].combine_chunks().dictionary_encode()
    hashes = pa.array([zlib.crc32(item.encode()) for item in items.dictionary.to_pylist()], pa.uint32())
    columns = {
        "surface": events["surface"],
        "day": day,
        "user": slots.of(timelines.users.to_pylist())[timelines.owner],
        "item": hashes.take(items.indices),
        "clicked": timelines.click_times != NEVER,
        **{name: events[name].is_null() for name in COLUMNS},
    }
    kept = (timelines.times < to_micros(before)) & (earlier_that_day < MAX_EVENTS_PER_USER_AND_DAY)
    return pa.table(columns).filter(kept)

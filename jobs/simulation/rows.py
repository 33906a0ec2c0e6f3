"""Events as loggers write them: clicks in a log of their own, some rows twice and some days late."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.simulation.behaviour import SECONDS_PER_DAY, SURFACES, Events
from longhist.jobs.simulation.inventory import Inventory
from longhist.jobs.simulation.people import Floats, Ints, People

REPEATED = 0.01
LATE = 0.02
LATEST = 4 * SECONDS_PER_DAY
DEVICES = pa.array(["phone", "desktop", "tablet"])


def event_rows(events: Events, people: People, inventory: Inventory, batch: str, start_ms: int) -> pa.Table:
    user = events.user
    return pa.table(
        {
            "timestamp": _times(events.time, start_ms),
            "puid": pa.array(people.number[user] + 1, mask=~people.has_account[user]).cast(pa.string()),
            "uniq_id": _labelled("d", people.number[user] + 1),
            "surface": pa.array(list(SURFACES)).take(events.surface),
            "event_id": _labelled(f"e{batch}-", np.arange(len(user))),
            "request_id": _labelled(f"r{batch}-", events.request),
            "query": inventory.text.take(pa.array(events.query, mask=events.query < 0)),
            "page": pa.array([surface.page for surface in SURFACES.values()]).take(events.surface),
            "device": DEVICES.take(people.device[user]),
            "context_features": _labelled("region=", people.region[user]),
            "item_id": inventory.item_id.take(events.item),
            "text": inventory.text.take(events.item),
            "position": pa.array(events.position, pa.int32(), mask=events.position < 0),
            "item_features": inventory.features.take(events.item),
        }
    )


def click_rows(impressions: pa.Table, clicked_at: Floats, start_ms: int) -> pa.Table:
    named = impressions.select(["puid", "uniq_id", "event_id"]).rename_columns({"event_id": "impression_id"})
    return named.add_column(0, "timestamp", _times(clicked_at, start_ms))


def deliveries(rng: np.random.Generator, time: Floats, end: float) -> tuple[Ints, Floats]:
    """Which rows reach the log before the end, and when, in that order."""
    rows = np.r_[np.arange(len(time)), np.flatnonzero(rng.random(len(time)) < REPEATED)]
    is_late = rng.random(len(rows)) < np.where(np.arange(len(rows)) < len(time), LATE, 0.5)
    arrival = time[rows] + is_late * np.minimum(rng.exponential(SECONDS_PER_DAY, len(rows)), LATEST)
    order = np.argsort(arrival, kind="stable")[: np.count_nonzero(arrival < end)]
    return rows[order], arrival[order]


def by_day(rows: pa.Table, arrival: Floats, start_ms: int) -> Iterator[tuple[int, pa.Table]]:
    """Rows in order of arrival, split by UTC day since 1970."""
    day = _milliseconds(arrival, start_ms) // (SECONDS_PER_DAY * 1000)
    for number, first, count in zip(*np.unique(day, return_index=True, return_counts=True), strict=True):
        yield int(number), rows.slice(first, count)


def _milliseconds(seconds: Floats, start_ms: int) -> Ints:
    return start_ms + (seconds * 1000).astype(np.int64)


def _times(seconds: Floats, start_ms: int) -> pa.Array:
    return pa.array(_milliseconds(seconds, start_ms), pa.timestamp("ms", "UTC"))


def _labelled(prefix: str, numbers: Ints) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

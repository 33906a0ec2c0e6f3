"""A request's recent events as a timeline, by the rule that makes timelines of the logs."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from longhist.model.inputs.history import EVENT_SCHEMA, Timelines, resolve
from longhist.model.inputs.requests import Event, event_table, read_column

CONTEXT_COLUMNS = ("request_id", "query", "page", "device", "context_features")
COPY_SCHEMA = pa.schema([*EVENT_SCHEMA, ("key", pa.int64()), ("content", pa.int64()), ("impression_id", pa.string())])


def request_timelines(
    requests: Sequence[tuple[Sequence[Event], Event, str]],
    surfaces: Mapping[str, str],
    fill_from_catalog: Callable[[pa.Table], pa.Table],
) -> Timelines:
    """For each (recent events, context, surface): the events before the request, and then its context as one more.

    Events may come in any order and with any repeats. Of two copies with one time, the first given stands.
    """
    events, columns = list[Event](), {name: list[Any]() for name in ("user", "timestamp", "surface", "impression_id")}
    for number, (recent, context, surface) in enumerate(requests):
        began = read_column([context], "timestamp")[0] or time.time_ns() // 1000
        times, its_surfaces, impression_ids = _placed(recent)
        is_seen = [
            at < began and (its_surface in surfaces or (its_surface is None and impression_id is not None))
            for at, its_surface, impression_id in zip(times, its_surfaces, impression_ids, strict=True)
        ]
        # The context goes first, since timelines come in the order of their first row.
        events += [{name: context.get(name) for name in CONTEXT_COLUMNS}, *compress(recent, is_seen)]
        columns["user"] += [str(number)] * (1 + sum(is_seen))
        columns["timestamp"] += [began, *compress(times, is_seen)]
        columns["surface"] += [surface, *compress(its_surfaces, is_seen)]
        columns["impression_id"] += [None, *compress(impression_ids, is_seen)]

    columns |= {name: read_column(events, name) for name in ("event_id", "item_id", "clicked_at")}
    # A click that does not say when it came has happened.
    for row in compress(range(len(events)), read_column(events, "clicked")):
        columns["clicked_at"][row] = columns["clicked_at"][row] or columns["timestamp"][row]
    copies = fill_from_catalog(event_table(events, **columns))
    more = [_keys(columns, copies), np.arange(len(events)), pa.array(columns["impression_id"], pa.string())]
    copies = pa.Table.from_arrays([*copies.columns, *more], schema=COPY_SCHEMA)
    return resolve(copies, [surface for surface, kind in surfaces.items() if kind == "ads"])


def _placed(events: Sequence[Event]) -> tuple[list[int], list[str | None], list[str | None]]:
    """Each event's time and surface, and the impression that it is a click on."""
    times, surfaces, impression_ids = (read_column(events, name) for name in ("timestamp", "surface", "impression_id"))
    if None in times:
        raise ValueError("Every recent event needs a timestamp.")
    if None in surfaces and any(
        surface is None and event.get("impression_id") is None for event, surface in zip(events, surfaces, strict=True)
    ):
        raise ValueError("Every recent event needs a surface.")
    return times, surfaces, impression_ids


def _keys(columns: Mapping[str, list[Any]], copies: pa.Table) -> np.ndarray:
    """A number that copies of one event share: they have one surface and id or, with no id, equal columns."""
    rows = zip(*map(columns.get, ("user", "surface", "impression_id", "event_id", "timestamp", "item_id")), strict=True)
    names: list[tuple[Any, ...]] = [
        (user, surface, impression_id, impression_id or event_id)
        if event_id or impression_id
        else (user, surface, at, item)
        for user, surface, impression_id, event_id, at, item in rows
    ]
    if len(set(names)) == len(names):
        return np.arange(len(names))
    counts = Counter(names)
    # Few events with no id share a time and an item, and only those need the other columns.
    if alike := [row for row, name in enumerate(names) if counts[name] > 1 and isinstance(name[2], int)]:
        for row, values in zip(alike, copies.drop_columns("clicked_at").take(alike).to_pylist(), strict=True):
            names[row] = (repr(values),)
    first: dict[tuple[Any, ...], int] = {}
    return np.array([first.setdefault(name, row) for row, name in enumerate(names)])

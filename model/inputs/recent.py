"""A request's recent events as a timeline, by the rule that makes timelines of the logs."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, count
from typing import Any

import numpy as np
import pyarrow as pa

from longhist.model.inputs.history import Timelines
from longhist.model.inputs.requests import EVENT_TYPES, Event, read_column, read_values, values_of
from longhist.model.inputs.resolution import resolve

CONTEXT_COLUMNS = ("request_id", "query", "page", "device", "context_features")
OTHER_COLUMNS = ("event_id", "item_id", "text", "position", "item_features", "text_embedding", "clicked", "clicked_at")
COPY_TYPES = EVENT_TYPES | {"impression_id": pa.string()}


def request_timelines(
    requests: Sequence[tuple[Sequence[Event], Event, str]],
    surfaces: Mapping[str, str],
    fill_from_catalog: Callable[[pa.Table], pa.Table],
) -> Timelines:
    """For each (recent events, context, surface): the events before the request, and then its context as one more.

    Events may come in any order and with any repeats. Of two copies with one time, the first given stands.
    """
    columns = {name: list[Any]() for name in (*COPY_TYPES, "clicked")}
    for number, (recent, context, surface) in enumerate(requests):
        began = read_column([context], "timestamp")[0] or time.time_ns() // 1000
        times, its_surfaces, impression_ids = _placed(recent)
        is_seen = [
            at < began and (its_surface in surfaces or (its_surface is None and impression_id is not None))
            for at, its_surface, impression_id in zip(times, its_surfaces, impression_ids, strict=True)
        ]
        # The context goes first, since timelines come in the order of their first row.
        columns["user"] += [str(number)] * (1 + sum(is_seen))
        columns["timestamp"] += [began, *compress(times, is_seen)]
        columns["surface"] += [surface, *compress(its_surfaces, is_seen)]
        columns["impression_id"] += [None, *compress(impression_ids, is_seen)]
        for name in (*CONTEXT_COLUMNS, *OTHER_COLUMNS):
            columns[name].append(context.get(name) if name in CONTEXT_COLUMNS else None)
            columns[name] += compress(values_of(recent, name), is_seen)

    columns |= {name: read_values(columns[name], name) for name in (*CONTEXT_COLUMNS, *OTHER_COLUMNS)}
    # A click that does not say when it came has happened.
    for row in compress(count(), columns["clicked"]):
        columns["clicked_at"][row] = columns["clicked_at"][row] or columns["timestamp"][row]
    arrays = [pa.array(columns[name], kind) for name, kind in COPY_TYPES.items()]
    copies = fill_from_catalog(pa.Table.from_arrays(arrays, list(COPY_TYPES)))
    copies = copies.append_column("key", pa.array(_keys(columns, copies)))
    copies = copies.append_column("content", pa.array(np.arange(len(copies))))
    return resolve(copies, [surface for surface, kind in surfaces.items() if kind == "ads"], list(EVENT_TYPES))


def _placed(events: Sequence[Event]) -> tuple[list[int], list[str | None], list[str | None]]:
    """Each event's time and surface, and the impression that it is a click on."""
    times, surfaces, impression_ids = (read_column(events, name) for name in ("timestamp", "surface", "impression_id"))
    if None in times:
        raise ValueError("Every recent event needs a timestamp.")
    named = zip(surfaces, values_of(events, "impression_id"), strict=True) if None in surfaces else ()
    if any(surface is None and impression_id is None for surface, impression_id in named):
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
        for row, values in zip(
            alike, copies.drop_columns(["clicked_at", "impression_id"]).take(alike).to_pylist(), strict=True
        ):
            names[row] = (repr(values),)
    first: dict[tuple[Any, ...], int] = {}
    return np.array([first.setdefault(name, row) for row, name in enumerate(names)])

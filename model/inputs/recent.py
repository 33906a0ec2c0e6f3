"""A request's recent events as a timeline, by the rule that makes timelines of the logs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from longhist.model.inputs.history import Timelines, resolve, to_micros
from longhist.model.inputs.requests import Event, event_table, read_column

GIVEN_COLUMNS = ("user", "timestamp", "surface", "event_id", "item_id", "clicked_at")


def request_timelines(
    requests: Sequence[tuple[Sequence[Event], Event, str]],
    surfaces: Mapping[str, str],
    fill_from_catalog: Callable[[pa.Table], pa.Table],
) -> Timelines:
    """For each (recent events, context, surface): the events before the request, and then its context as one more.

    Events may come in any order and with any repeats. Of two copies with one time, the first given stands.
    """
    now, events, rows = to_micros(datetime.now(UTC)), list[Event](), list[tuple[Any, ...]]()
    for number, (recent, context, surface) in enumerate(requests):
        began = read_column([context], "timestamp")[0] or now
        # The context goes first, since timelines come in the order of their first row.
        events.append(context)
        rows.append((str(number), began, surface, None, None, None, None))
        for event, row in zip(recent, _read(recent), strict=True):
            time, its_surface, *_, impression_id = row
            if time < began and (its_surface in surfaces or (impression_id and its_surface is None)):
                events.append(event)
                rows.append((str(number), *row))
    *given, impression_ids = zip(*rows, strict=True)
    copies = fill_from_catalog(event_table(events, **dict(zip(GIVEN_COLUMNS, given, strict=True))))
    copies = copies.append_column("key", pa.array(_keys(rows, copies)))
    copies = copies.append_column("content", pa.array(np.arange(len(rows))))
    copies = copies.append_column("impression_id", pa.array(impression_ids, pa.string()))
    return resolve(copies, [surface for surface, kind in surfaces.items() if kind == "ads"])


def _read(events: Sequence[Event]) -> list[tuple[Any, ...]]:
    """Each event's time, surface, id, item and time of click, and the impression that it is a click on."""
    names = ("timestamp", "surface", "event_id", "item_id", "impression_id", "clicked", "clicked_at")
    times, surfaces, ids, items, impressions, clicked, clicked_at = (read_column(events, name) for name in names)
    if None in times:
        raise ValueError("Every recent event needs a timestamp.")
    if any(
        surface is None and event.get("impression_id") is None for event, surface in zip(events, surfaces, strict=True)
    ):
        raise ValueError("Every recent event needs a surface.")
    # A click that does not say when it came has happened.
    clicks = [at or (time if flag else None) for time, flag, at in zip(times, clicked, clicked_at, strict=True)]
    ids = [None if impression else event_id for event_id, impression in zip(ids, impressions, strict=True)]
    return list(zip(times, surfaces, ids, items, clicks, impressions, strict=True))


def _keys(rows: Sequence[tuple[Any, ...]], copies: pa.Table) -> list[int]:
    """A number that copies of one event share: they have one surface and id or, with no id, equal columns."""
    names: list[tuple[Any, ...]] = [
        (user, surface, event_id, impression_id) if event_id or impression_id else (user, surface, time, item)
        for user, time, surface, event_id, item, _, impression_id in rows
    ]
    counts = Counter(names)
    # Few events with no id share a time and an item, and only those need the other columns.
    if alike := [row for row, name in enumerate(names) if counts[name] > 1 and isinstance(name[2], int)]:
        for row, columns in zip(alike, copies.drop_columns("clicked_at").take(alike).to_pylist(), strict=True):
            names[row] = (repr(columns),)
    first: dict[tuple[Any, ...], int] = {}
    return [first.setdefault(name, row) for row, name in enumerate(names)]

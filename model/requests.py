"""The ranker's mappings as event tables, read the way that ingest reads logs."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.model.history import EVENT_SCHEMA, to_micros

Event = Mapping[str, Any]

CATALOG_FILE = "catalog.arrow"
CATALOG_COLUMNS = ("text", "item_features", "text_embedding")


def event_table(events: Sequence[Event], **given: Sequence[object]) -> pa.Table:
    """Other keys are ignored. `given` columns take the place of the events' own."""
    present = set[str]().union(*events)
    columns = {}
    for column in EVENT_SCHEMA:
        name = column.name
        if name not in present and name not in given:
            columns[name] = pa.nulls(len(events), column.type)
            continue
        values = given[name] if name in given else [event.get(name) for event in events]
        try:
            read = _READERS.get(name, _token)
            columns[name] = pa.array([None if value is None else read(value) for value in values], column.type)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{name} cannot be read: {error}") from None
    return pa.table(columns, schema=EVENT_SCHEMA)


def click_time(event: Event) -> object:
    """A click in the ranker's buffer has happened, whether or not it says when."""
    clicked = event.get("clicked")
    if isinstance(clicked, str):
        clicked = clicked.strip().lower() in ("1", "1.0", "true", "t", "yes", "y")
    return event.get("clicked_at") or (event.get("timestamp") if clicked and clicked == clicked else None)


class Catalog:
    """Item columns that ingest joined to the logs, and that the ranker therefore need not know."""

    def __init__(self, folder: Path) -> None:
        file = folder / CATALOG_FILE
        self._items = pa.ipc.open_file(pa.memory_map(str(file))).read_all() if file.exists() else None
        keys = zip(*self._items.select(["surface", "item_id"]).to_pydict().values(), strict=True) if self._items else ()
        self._rows = {key: row for row, key in enumerate(keys)}

    def fill(self, events: pa.Table) -> pa.Table:
        if not self._items:
            return events
        keys = zip(events["surface"].to_pylist(), events["item_id"].to_pylist(), strict=True)
        items = self._items.take(pa.array(map(self._rows.get, keys), pa.int64()))
        for name in set(CATALOG_COLUMNS) & set(items.column_names):
            events = events.set_column(events.column_names.index(name), name, pc.coalesce(events[name], items[name]))
        return events


def _time(value: Any) -> int:
    if isinstance(value, np.datetime64):
        return int(value.astype("datetime64[us]").astype(np.int64))
    if isinstance(value, int | float | np.number):
        return round(value * next((scale for scale in (10**6, 10**3, 1) if value * scale < 1e17), 1e-3))
    time = datetime.fromisoformat(value) if isinstance(value, str) else value
    if not isinstance(time, datetime):
        raise TypeError(f"{value!r} is not a datetime, ISO 8601 text or a Unix time")
    return to_micros(time if time.tzinfo else time.replace(tzinfo=UTC))


def _token(value: Any) -> str | None:
    if isinstance(value, float) and not value % 1 > 0:  # as pandas has whole numbers with gaps
        return str(int(value)) if value == value else None
    return str(value).strip(" ") or None


def _text(value: Any) -> str | None:
    return (str(value) or None) if value == value else None


def _features(value: Any) -> list[str] | None:
    items = [value] if isinstance(value, str) else value
    return list(dict.fromkeys(str(item) for item in items if item not in (None, ""))) or None


_READERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(["timestamp", "clicked_at"], _time),
    **dict.fromkeys(["text", "query"], _text),
    **dict.fromkeys(["context_features", "item_features"], _features),
    "position": lambda value: int(value) if value == value else None,
    "text_embedding": lambda value: np.asarray(value, np.float32),
}

"""The ranker's mappings as event tables. A value must come out as it does from `ingest`, or the model sees another."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from longhist.model.inputs.history import EVENT_SCHEMA, to_micros

Event = Mapping[str, Any]

NOTHING = {"", "null", "NULL", "Null", "nan", "NaN", "NAN", "\\N"}
FLAGS = dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], True) | dict.fromkeys(
    ["0", "0.0", "false", "f", "no", "n"], False
)


def event_table(events: Sequence[Event], **given: Sequence[object] | np.ndarray) -> pa.Table:
    """Other keys are ignored. `given` columns are taken as they are, in place of the events' own."""
    present, columns = _READERS.keys() & set[str]().union(*events), []
    for column in EVENT_SCHEMA:
        values = given.get(column.name)
        if values is None and column.name in present:
            values = read_column(events, column.name)
        columns.append(pa.nulls(len(events), column.type) if values is None else pa.array(values, column.type))
    return pa.Table.from_arrays(columns, schema=EVENT_SCHEMA)


def read_column(events: Sequence[Event], name: str) -> list[Any]:
    read = _READERS[name]
    try:
        return [None if (value := event.get(name)) is None else read(value) for event in events]
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


def _is_missing(value: Any) -> bool:
    """NaN, NaT and NA, which is what pandas has for a gap."""
    unequal = value != value
    return not isinstance(unequal, np.ndarray) and (not isinstance(unequal, bool | np.bool_) or bool(unequal))


def _time(value: Any) -> int | None:
    if type(value) is not datetime:
        if _is_missing(value) or value == "":
            return None
        if isinstance(value, np.datetime64):
            return int(value.astype("datetime64[us]").astype(np.int64))
        if isinstance(value, str):
            value = (
                float(value)
                if len(value) > 8 and value.replace(".", "", 1).isdigit()
                else datetime.fromisoformat(value)
            )
        if isinstance(value, int | float | np.number):
            since_1970 = float(value)  # the size of the number tells its unit
            return round(since_1970 * next((scale for scale in (1e6, 1e3, 1) if since_1970 * scale < 1e17), 1e-3))
        if not isinstance(value, datetime):
            raise TypeError(f"{value!r} is not a datetime, ISO 8601 text or a Unix time")
    return to_micros(value if value.tzinfo else value.replace(tzinfo=UTC))


def _text(value: Any) -> str | None:
    if type(value) is str:
        return value or None
    if _is_missing(value):
        return None
    if isinstance(value, bytes):
        return value.decode() or None
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def _token(value: Any) -> str | None:
    if type(value) is not str:
        is_whole = isinstance(value, float | np.floating) and value.is_integer()  # as pandas has ids with gaps
        value = _text(int(value) if is_whole else value) or ""
    token: str = value.strip(" ")
    return None if token in NOTHING else token


def _flag(value: Any) -> bool | None:
    if type(value) is bool or (token := _token(value)) is None:
        return value is True
    if token.lower() not in FLAGS:
        raise ValueError(f"{value!r} is not 0/1, true/false or yes/no")
    return FLAGS[token.lower()]


def _position(value: Any) -> int | None:
    number = value if type(value) is int else float(_token(value) or "nan")
    if number == number and not (1 <= number < 2**31 and number % 1 == 0):
        raise ValueError(f"{value!r} is not a whole number from 1 up")
    return int(number) if number == number else None


def _features(value: Any) -> list[str] | None:
    if not isinstance(value, (list, tuple, set, np.ndarray)):
        if type(value) is not str and isinstance(value, Mapping):
            return _features([f"{key}={item}" for key, item in value.items()])
        text = (_text(value) or "").strip(" ")
        if not text.startswith("["):
            return [text] if text else None
        value = json.loads(text)
    return list(dict.fromkeys([name for item in value if item is not None and (name := _text(item))])) or None


def _embedding(value: Any) -> np.ndarray | None:
    if _is_missing(value) or (isinstance(value, str) and _token(value) is None):
        return None
    numbers = np.asarray(json.loads(value) if isinstance(value, str) else value, np.float32)
    if numbers.ndim != 1:
        raise ValueError("it is not a list of numbers")
    return numbers


_READERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(["surface", "event_id", "impression_id", "request_id", "page", "device", "item_id"], _token),
    **dict.fromkeys(["timestamp", "clicked_at"], _time),
    **dict.fromkeys(["text", "query"], _text),
    **dict.fromkeys(["context_features", "item_features"], _features),
    "clicked": _flag,
    "position": _position,
    "text_embedding": _embedding,
}

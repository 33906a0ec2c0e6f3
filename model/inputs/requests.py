"""The ranker's mappings as event tables. A value must come out as it does from `ingest`, or the model sees another."""

import itertools
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from longhist.model.inputs.history import EVENT_SCHEMA, to_micros

Event = Mapping[str, Any]

EVENT_TYPES = dict(zip(EVENT_SCHEMA.names, EVENT_SCHEMA.types, strict=True))

# What exporters write for a missing value. A page or a device may really be called "NA" or "none"; an id may not.
NO_LABEL = frozenset(["", "null", "NULL", "Null", "nan", "NaN", "NAN", "\\N"])
NO_VALUE = NO_LABEL.union(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "None", "none", "NONE", "undefined", "nil", "<nil>", "(null)", "(not set)"],
    ["#DIV/0!", "#NAME?", "#NUM!", "#REF!", "#VALUE!"],
    ["[object Object]", str(uuid.UUID(int=0)), uuid.UUID(int=0).hex],
)
THROUGH_A_FLOAT = r"^(?:-?(?:0|[1-9][0-9]*)\.0+|[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9]{1,3})$"  # 42.0, 4.2E1, 1e+05
UNIX_TIME = r"^(?:[0-9]{9,19}(?:\.[0-9]+)?|[1-9]\.[0-9]+[eE]\+?(?:0?[89]|1[0-8]))$"
FLAGS = dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], True) | dict.fromkeys(
    ["0", "0.0", "false", "f", "no", "n"], False
)


def event_table(events: Sequence[Event], **given: Sequence[object] | np.ndarray) -> pa.Table:
    """Other keys are ignored. `given` columns are taken as they are, in place of the events' own."""
    present, columns = _READERS.keys() & set[str]().union(*events), []
    for name, kind in EVENT_TYPES.items():
        values = given.get(name)
        if values is None and name in present:
            values = read_column(events, name)
        columns.append(pa.nulls(len(events), kind) if values is None else pa.array(values, kind))
    return pa.Table.from_arrays(columns, schema=EVENT_SCHEMA)


def read_column(events: Sequence[Event], name: str) -> list[Any]:
    return read_values(values_of(events, name), name)


def values_of(events: Sequence[Event], name: str) -> list[Any]:
    """A column as it was given. The store's events are held by column already."""
    values: list[Any] = events.column(name) if hasattr(events, "column") else [event.get(name) for event in events]
    return values


def read_values(values: list[Any], name: str) -> list[Any]:
    read = _READERS[name]
    if _are_as_read([value for value in values if value is not None], read):
        return values
    try:
        return [None if value is None else read(value) for value in values]
    except (ValueError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


def _are_as_read(values: list[Any], read: Callable[[Any], object]) -> bool:
    """Whether `read` would change none of them, as with events from Redis. That is faster to check than to do."""
    types = set(map(type, values))
    if types == {str} and read is _id:
        return NO_VALUE.isdisjoint(values) and not any(map("".join(values).__contains__, " .+"))
    if types == {str} and read is _text:
        return all(values)
    if types == {str} and read is _label:
        return all(_label(value) == value for value in set(values))
    if types == {int} and read is _time:
        return bool(min(values) >= 10**14 and max(values) < 10**16)
    if types == {int} and read is _position:
        return bool(min(values) >= 1 and max(values) < 2**31)
    if types == {list} and read is _features:
        names = list(itertools.chain.from_iterable(values))
        are_text = all(values) and set(map(type, names)) == {str} and all(names)
        return are_text and (len(names) == len(values) or sum(map(len, map(set, values))) == len(names))
    return not types or (types == {bool} and read is _flag)


def _is_missing(value: Any) -> bool:
    """NaN, NaT and NA, which is what pandas has for a gap."""
    unequal = value != value
    return not isinstance(unequal, np.ndarray) and (not isinstance(unequal, bool | np.bool_) or bool(unequal))


def _time(value: Any) -> int | None:
    if type(value) is not datetime:
        if _is_missing(value) or (isinstance(value, str) and (value := value.strip(" ")) in NO_VALUE):
            return None
        if isinstance(value, np.datetime64):
            return int(value.astype("datetime64[us]").astype(np.int64))
        if isinstance(value, int | float | Decimal | np.number) or (
            isinstance(value, str) and re.match(UNIX_TIME, value)
        ):
            return _since_epoch(value)
        if isinstance(value, str):
            tidy = re.sub(r" ?UTC$", "Z", value.upper().replace("/", "-"))
            value = datetime.fromisoformat(
                re.sub(r"(?<=\d) (?=[Z+-])", "", re.sub(r"^(.{11})(\d:)", r"\g<1>0\2", tidy))
            )
        if not isinstance(value, datetime):
            raise TypeError(f"{value!r} is not a datetime, ISO 8601 text or a Unix time")
    return to_micros(value if value.tzinfo else value.replace(tzinfo=UTC))


def _since_epoch(value: Any) -> int:
    """The size of the number tells its unit: seconds, milliseconds, microseconds or nanoseconds."""
    number = float(value)
    if number < 1e14:
        return round(number * (1e6 if number < 1e11 else 1e3))
    return int(Decimal(str(value))) // (1 if number < 1e17 else 1000)


def _text(value: Any) -> str | None:
    return (value if type(value) is str else _as_text(value)) or None


def _as_text(value: Any) -> str | None:
    if value is None or _is_missing(value):
        return None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.hex()
    if isinstance(value, list | tuple):  # inside a feature, as Spark spells it
        return f"[{', '.join('null' if (text := _as_text(item)) is None else text for item in value)}]"
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def _label(value: Any) -> str | None:
    if type(value) is not str:
        is_whole = isinstance(value, float | np.floating) and value.is_integer()  # as pandas has numbers with gaps
        value = _text(int(value) if is_whole else value) or ""
    label: str = value.strip(" ")
    return None if label in NO_LABEL else label


def _id(value: Any) -> str | None:
    if isinstance(value, bytes) and len(value) == 16 and not re.fullmatch(rb"[ -~]*", value):
        value = uuid.UUID(bytes=value)
    if (text := _label(value)) is None or text in NO_VALUE:
        return None
    if ("." in text or "+" in text) and re.match(THROUGH_A_FLOAT, text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def _flag(value: Any) -> bool | None:
    if type(value) is bool or (token := _id(value)) is None:
        return value is True
    if token.lower() not in FLAGS:
        raise ValueError(f"{value!r} is not 0/1, true/false or yes/no")
    return FLAGS[token.lower()]


def _position(value: Any) -> int | None:
    number = value if type(value) is int else float(_id(value) or "nan")
    if number == number and not (1 <= number < 2**31 and number % 1 == 0):
        raise ValueError(f"{value!r} is not a whole number from 1 up")
    return int(number) if number == number else None


def _features(value: Any) -> list[str] | None:
    if not isinstance(value, (list, tuple, set, np.ndarray)):
        if type(value) is not str and isinstance(value, Mapping):
            pairs = sorted((str(key), text) for key, item in value.items() if (text := _as_text(item)) is not None)
            return [f"{key}={text}" for key, text in pairs] or None
        text = (_text(value) or "").strip(" ")
        if not text.startswith("["):
            return [text] if text else None
        value = json.loads(text)
    return list(dict.fromkeys([name for item in value if (name := _text(item))])) or None


def _embedding(value: Any) -> np.ndarray | None:
    if _is_missing(value) or (isinstance(value, str) and _id(value) is None):
        return None
    numbers = np.asarray(json.loads(value) if isinstance(value, str) else value, np.float32)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise ValueError("it is not a list of finite numbers")
    return numbers


_READERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(["event_id", "impression_id", "request_id", "item_id"], _id),
    **dict.fromkeys(["surface", "page", "device"], _label),
    **dict.fromkeys(["timestamp", "clicked_at"], _time),
    **dict.fromkeys(["text", "query"], _text),
    **dict.fromkeys(["context_features", "item_features"], _features),
    "clicked": _flag,
    "position": _position,
    "text_embedding": _embedding,
}

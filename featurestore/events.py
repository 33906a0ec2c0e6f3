"""The bytes that Redis holds of a user's recent events. docs/recent-events.md is the specification.

A *seed* is the newest events of the user's timeline, as `publish` found it. A *live event* came from `record`.
"""

import json
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from longhist.featurestore.errors import DamagedRecordError
from longhist.featurestore.record import EPOCH, newer_format

Event = dict[str, Any]
"""Event columns and their values. Times are microseconds since 1970."""

SEED_FORMAT = 1
SEED_MAGIC = b"LR"
SEED_HEADER = struct.Struct("<2sBxqq")  # magic, format, version of the timelines, time of the oldest event
MAX_EVENT_BYTES = 65_536
MAX_FLOAT32 = float(np.finfo(np.float32).max)
MICROS_IN_1980 = 315_532_800_000_000

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class Events(Sequence[Event]):
    """A sequence of events that is held by column, as a seed is. A scorer reads it without making any row."""

    def __init__(self, columns: Mapping[str, list[Any]], more: Sequence[Event] = ()) -> None:
        self._columns, self._more, self._seeded = columns, more, len(columns.get("timestamp", ()))

    def column(self, name: str) -> list[Any]:
        """With None for an event that lacks it."""
        return (self._columns.get(name) or [None] * self._seeded) + [event.get(name) for event in self._more]

    @cached_property
    def _rows(self) -> list[Event]:
        rows = (zip(self._columns, values, strict=True) for values in zip(*self._columns.values(), strict=True))
        return [*({name: value for name, value in row if value is not None} for row in rows), *self._more]

    def __len__(self) -> int:
        return self._seeded + len(self._more)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __eq__(self, other: object) -> bool:
        return self._rows == other

    def __repr__(self) -> str:
        return f"Events({self._rows!r})"


def pack_seed(columns: Mapping[str, Sequence[Any]], timelines_version: int) -> bytes:
    """`columns` has a list for each event column, oldest event first. By columns, like values compress together."""
    filled = {name: values for name, values in columns.items() if values.count(None) < len(values)}
    header = SEED_HEADER.pack(SEED_MAGIC, SEED_FORMAT, timelines_version, columns["timestamp"][0])
    return header + zlib.compress(_to_json(filled).encode())


def unpack_seed(seed: bytes, key: str) -> tuple[int, dict[str, list[Any]]]:
    """The version of the timelines, and the columns that any event has."""
    try:
        magic, format_, timelines_version, _ = SEED_HEADER.unpack_from(seed)
        if magic == SEED_MAGIC and format_ > SEED_FORMAT:
            raise newer_format(key, format_)
        columns = json.loads(zlib.decompress(seed[SEED_HEADER.size :]))
    except (struct.error, zlib.error):
        raise DamagedRecordError(f"The events at {key} are damaged. Delete the key.") from None
    return timelines_version, columns


def checked(given: Mapping[str, Any]) -> Event:
    """The event columns of `given`, as JSON can hold them.

    What is stored is read on every request for days, so a value that a scorer could not read is refused here.
    """
    event: Event = {}
    for name, check in _CHECKS.items():
        value = given.get(name)
        value = value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else value
        if value is None or value == "" or value != value:
            continue
        try:
            event[name] = check(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{name} cannot be read: {error}") from None
    if "timestamp" not in event:
        raise ValueError("timestamp is missing")
    if not event.keys() & {"surface", "impression_id"}:
        raise ValueError("surface is missing, and so is the impression_id that would make this a click")
    return event


def pack_live(event: Event) -> bytes:
    packed = _to_json(event).encode()
    if len(packed) > MAX_EVENT_BYTES:
        raise ValueError(f"it takes {len(packed):,} bytes, and the limit is {MAX_EVENT_BYTES:,}")
    return packed


def unpack_live(members: Sequence[bytes], key: str) -> list[Event]:
    try:
        events: list[Event] = json.loads(b"[%b]" % b",".join(members))
    except ValueError:
        raise DamagedRecordError(f"An event at {key} is not JSON. Delete the key.") from None
    return events


def read_time(value: Any) -> int:
    """Microseconds since 1970, of a `datetime`, ISO 8601 text or a Unix time."""
    if isinstance(value, str) and len(value) > 8 and value.replace(".", "", 1).isdecimal():
        value = float(value)
    elif isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ValueError("it is not ISO 8601 or a Unix time") from None
    if isinstance(value, datetime):
        micros = (value.replace(tzinfo=value.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
    elif 0 < value < 1e20:  # the size of the number tells its unit
        micros = round(value * next((scale for scale in (1e6, 1e3, 1) if value * scale < 1e17), 1e-3))
    else:
        micros = 0
    if not MICROS_IN_1980 <= micros < 2**53:
        raise ValueError("it is before 1980, or centuries away")
    return micros


def _scalar(value: Any) -> str | float:
    if not isinstance(value, str | int | float):
        raise TypeError(f"it is {type(value).__name__}, not text or a number")
    return value


def _flag(value: Any) -> bool:
    if value not in (True, False, "1", "0", "true", "false"):
        raise ValueError("it is not true or false")
    return value in (True, "1", "true")


def _position(value: Any) -> int:
    if not 1 <= float(value) < 2**31 or float(value) % 1:
        raise ValueError("it is not a whole number from 1 up")
    return int(float(value))


def _float32(value: Any) -> float:
    if not abs(float(value)) <= MAX_FLOAT32:
        raise ValueError("it is not a list of finite numbers")
    return float(value)


def read_features(value: Any) -> list[object]:
    """A list of features, or the text of just one."""
    if isinstance(value, str) and not value.lstrip(" ").startswith("["):
        return [value.strip(" ")]
    return _list_of(_scalar)(value)


def _list_of(check: Callable[[Any], object]) -> Callable[[Any], list[object]]:
    def check_list(values: Any) -> list[object]:
        if not isinstance(values, list | tuple):
            raise ValueError("it is not a list")
        return list(map(check, values))

    return check_list


_CHECKS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(["timestamp", "clicked_at"], read_time),
    **dict.fromkeys(["surface", "event_id", "impression_id", "request_id", "item_id"], _scalar),
    **dict.fromkeys(["query", "page", "device", "text"], _scalar),
    **dict.fromkeys(["context_features", "item_features"], read_features),
    "clicked": _flag,
    "position": _position,
    "text_embedding": _list_of(_float32),
}

"""Rows that arrive as Python dicts, from JSON and Avro, to columns. Numbers become text, so that no id is rounded.

A field has the type that most of its values have. A value that does not fit costs its own row, and only if the mapping
names the field.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from longhist.featurestore.ids import text_of_bytes
from longhist.jobs.ingest.logs.inputs import Fields, Inputs, spellings
from longhist.jobs.ingest.logs.log_file import NOT_TEXT, UNDECODABLE, Layout, rejects
from longhist.jobs.ingest.logs.shapes import Types
from longhist.model.inputs.requests import FLAGS

Record = dict[str, Any]

# An object with more keys, or a value that lies deeper, is given to the mapping as JSON text.
MAX_KEYS = 1000
MAX_DEPTH = 12
JSON_TEXT = pa.large_string()  # marks such a field; Spark gets a plain string

KINDS = {dict: "object", list: "list", bool: "boolean"}
EMPTY: tuple[object, ...] = (None, "", [], {})  # says nothing of a type: PHP writes an empty object as []


def layout(batches: Iterable[Sequence[Record]], inputs: Inputs) -> Layout:
    header, counts = dict[str, None](), _KindCounts()
    for records in batches:
        header |= dict.fromkeys(itertools.islice(_keys(records), MAX_KEYS - min(len(header), MAX_KEYS)))
        counts.add_fields(records, inputs.fields, depth=0)
    types = {name: inner.winner(name, inputs.fields[name], inputs) for name, inner in counts.fields.items()}
    return Layout(header=[key.encode(errors="replace").decode() for key in header], types=inputs.narrow(types))


def columns(records: Sequence[Record], types: Types, inputs: Inputs) -> Iterator[pa.Table]:
    """The rows that fit `types`, and rejects for the others."""
    converter, rows = _Converter(inputs), range(len(records))
    arrays = converter.fields(records, rows, types, inputs.fields)
    table = pa.table(arrays or {"__none": pa.nulls(len(records))})
    yield table.filter([row not in converter.faults for row in rows]) if converter.faults else table
    by_reason = defaultdict(list)
    for reason, value in converter.faults.values():
        by_reason[reason].append(value)
    yield from itertools.starmap(rejects, by_reason.items())


@dataclass
class _KindCounts:
    """How often a field's values were of each kind, and the same for what they held."""

    kinds: Counter[str] = field(default_factory=Counter)
    fields: dict[str, "_KindCounts"] = field(default_factory=lambda: defaultdict(_KindCounts))
    items: "_KindCounts | None" = None
    is_wide: bool = False

    def add(self, values: Sequence[Any], read: Fields, depth: int) -> None:
        found = Counter(map(type, (value for value in values if value or value not in EMPTY)))
        for kind, count in found.items():
            self.kinds[KINDS.get(kind, "text") if depth < MAX_DEPTH else "deep"] += count
        if dict in found and depth < MAX_DEPTH:
            self.add_fields([value for value in values if type(value) is dict], read, depth + 1)
        if depth < MAX_DEPTH and (lists := [value for value in values if type(value) is list]):
            self.items = self.items or _KindCounts()
            self.items.add(list(itertools.chain.from_iterable(lists)), read, depth + 1)

    def add_fields(self, records: Sequence[Record], read: Fields, depth: int) -> None:
        keys = _keys(records)
        if not read and len(self.fields.keys() | keys) > MAX_KEYS:
            self.is_wide = True
            return
        for name in read or filter(_is_sound, keys):
            for key in spellings(keys, name) if read else [name]:
                self.fields[name].add([record.get(key) for record in records], read.get(name, {}), depth)

    def winner(self, name: str, read: Fields, inputs: Inputs) -> pa.DataType:
        kinds = +self.kinds
        if "deep" in kinds:
            return JSON_TEXT
        if read:  # the mapping reaches inside
            kinds = Counter({kind: kinds[kind] for kind in ("object", "list") if kind in kinds})
        if name not in inputs.words and "text" in kinds:
            del kinds["boolean"]  # text holds both
        ties = ("list", "object", "text", "boolean") if name in inputs.lists else ("text", "boolean", "object", "list")
        kind = max(ties, key=kinds.__getitem__) if kinds else "list" if self.items and name in inputs.lists else None
        if kind == "object" and self.is_wide:
            return JSON_TEXT
        if kind == "object":
            inner = self.fields.items()
            return pa.struct({key: each.winner(key.lower(), read.get(key, {}), inputs) for key, each in inner})
        if kind == "list" and self.items:
            return pa.list_(self.items.winner(name, read, inputs))
        return pa.null() if kind is None else pa.bool_() if kind == "boolean" else pa.string()


class _Converter:
    """Each method takes values, and for each the row that it belongs to."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.faults: dict[int, tuple[str, str]] = {}  # by row: the reason and the value

    def fields(self, records: Sequence[Record], rows: Sequence[int], types: Types, read: Fields) -> dict[str, pa.Array]:
        keys, arrays = _keys(records) if read else [], {}
        for name, kind in types.items():
            first, *others = spellings(keys, name.lower()) or [name]
            values = [record.get(first) for record in records]
            for key in others:
                for at, other in enumerate(record.get(key) for record in records):
                    if values[at] is None:
                        values[at] = other
                    elif other is not None and _shown(other) != _shown(values[at]):
                        self.faults[rows[at]] = f'two values of "{name}", under keys that differ in case', _shown(other)
            arrays[name] = self._array(values, rows, kind, name.lower(), read.get(name.lower(), {}))
        return arrays

    def _array(self, values: list[Any], rows: Sequence[int], kind: pa.DataType, name: str, read: Fields) -> pa.Array:
        if pa.types.is_struct(kind):
            for value, row in zip(values, rows, strict=True):
                if type(value) is not dict and value not in EMPTY:
                    self._misfit(value, row, name)
            records = [value if type(value) is dict else {} for value in values]
            inner = self.fields(records, rows, {each.name: each.type for each in kind}, read)
            missing = pa.array([type(value) is not dict for value in values], pa.bool_())
            return pa.StructArray.from_arrays(list(inner.values()), list(inner), mask=missing)
        if pa.types.is_list(kind):
            lists = [value if type(value) is list else [] if value in EMPTY else [value] for value in values]
            sizes = np.array([len(items) for items in lists], np.int32)
            flat, owners = list(itertools.chain.from_iterable(lists)), np.repeat(rows, sizes).tolist()
            items = self._array(flat, owners, kind.value_type, name, read)
            missing = pa.array([value is None for value in values], pa.bool_())
            return pa.ListArray.from_arrays(np.r_[0, sizes.cumsum()].astype(np.int32), items, mask=missing)
        if pa.types.is_boolean(kind):
            return pa.array([self._flag(value, row, name) for value, row in zip(values, rows, strict=True)], kind)
        if set(map(type, values)) <= {str, type(None)} and _is_sound("".join(filter(None, values))):
            return pa.array(values, pa.string())
        takes_json = kind == JSON_TEXT or name in self._inputs.lists or name not in self._inputs.words
        texts = [self._text(value, row, name, takes_json) for value, row in zip(values, rows, strict=True)]
        return pa.array(texts, pa.string())

    def _text(self, value: Any, row: int, name: str, takes_json: bool) -> bytes | None:
        if isinstance(value, dict | list):
            if not value:
                return None
            if (text := _json(value)) is None or not takes_json:
                self._misfit(value, row, name)
                return None
        elif (text := _plain(value)) is None:
            return None
        if UNDECODABLE in text and name in self._inputs.words:
            self.faults[row] = NOT_TEXT, text
        return text.replace(UNDECODABLE, "\ufffd").encode(errors="replace")  # half of a surrogate pair becomes "?"

    def _flag(self, value: Any, row: int, name: str) -> bool | None:
        if type(value) is bool:
            return value
        flag = None if isinstance(value, dict | list) else FLAGS.get(str(value).strip().lower())
        if flag is None and value not in EMPTY:
            self._misfit(value, row, name)
        return flag

    def _misfit(self, value: Any, row: int, name: str) -> None:
        if name in self._inputs.words:
            self.faults[row] = f'a value of "{name}" whose type differs from the other rows\'', _shown(value)


def _keys(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(records)))


def _is_sound(text: str) -> bool:
    """Without undecodable bytes, or half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return text.isascii() or (UNDECODABLE not in text and text.encode(errors="replace").decode() == text)


def _plain(value: Any) -> str | None:
    match value:
        case None:
            return None
        case bool():
            return str(value).lower()
        case bytes():
            return text_of_bytes(value)
        case date():
            return value.isoformat()
        case Decimal():
            return f"{value:f}"
    return None if value != value else str(value)


def _json(value: Any) -> str | None:
    try:
        return json.dumps(value, ensure_ascii=False, default=_plain)
    except RecursionError:
        return None


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else _json(value) or "..."

"""Rows that arrive as Python dicts, from JSON and Avro, to columns. Numbers become text, so that no id is rounded.

A value that does not fit its field's type costs its own row, and only if the mapping names the field.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from longhist.featurestore.ids import text_of_bytes
from longhist.jobs.ingest.logs.inputs import Fields, Inputs, spellings
from longhist.jobs.ingest.logs.log_file import NOT_TEXT, UNDECODABLE, rejects
from longhist.jobs.ingest.logs.shapes import Types
from longhist.model.inputs.requests import FLAGS

Record = dict[str, Any]

JSON_TEXT = pa.large_string()  # marks a field that the mapping is given as JSON text; Spark gets a plain string

EMPTY: tuple[object, ...] = (None, "", [], {})  # says nothing of a type: PHP writes an empty object as []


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


class _Converter:
    """Each method takes values, and for each the row that it belongs to."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.faults: dict[int, tuple[str, str]] = {}  # by row: the reason and the value

    def fields(self, records: Sequence[Record], rows: Sequence[int], types: Types, read: Fields) -> dict[str, pa.Array]:
        keys, arrays = keys_of(records) if read else [], {}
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
        if set(map(type, values)) <= {str, type(None)} and is_sound("".join(filter(None, values))):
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


def keys_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(records)))


def is_sound(text: str) -> bool:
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

"""Which fields a file of JSON or Avro has. Every record is looked at, since any may be the first to have one.

A field has the type that most of its values have.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from longhist.jobs.ingest.logs.inputs import Fields, Inputs, spellings
from longhist.jobs.ingest.logs.log_file import Layout
from longhist.jobs.ingest.logs.records import EMPTY, JSON_TEXT, Record, is_sound, keys_of

# An object with more keys, or a value that lies deeper, is given to the mapping as JSON text.
MAX_KEYS = 1000
MAX_DEPTH = 12

KINDS = {dict: "object", list: "list", bool: "boolean"}


class Survey:
    """Of a file, or of one split of it."""

    def __init__(self, cause: str | None = None) -> None:
        self.header = dict[str, None]()
        self.has_rows = False
        self.cause = cause  # why reading broke off
        self._counts = _KindCounts()

    def add(self, records: Sequence[Record], inputs: Inputs) -> None:
        self.has_rows |= bool(records)
        self._add_to_header(keys_of(records))
        self._counts.add_fields(records, inputs.fields, depth=0)

    def absorb(self, later: Self) -> None:
        """Add the next split's survey."""
        self.has_rows, self.cause = self.has_rows or later.has_rows, self.cause or later.cause
        self._add_to_header(later.header)
        self._counts.absorb(later._counts)

    def layout(self, inputs: Inputs, *, can_split: bool) -> Layout:
        types = {name: inner.winner(name, inputs.fields[name], inputs) for name, inner in self._counts.fields.items()}
        header = [key.encode(errors="replace").decode() for key in self.header]
        return Layout(header=header, types=inputs.narrow(types), has_rows=self.has_rows, can_split=can_split)

    def _add_to_header(self, keys: Iterable[str]) -> None:
        self.header = dict.fromkeys(itertools.islice(self.header | dict.fromkeys(keys), MAX_KEYS))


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
        keys = keys_of(records)
        if not read and len(self.fields.keys() | keys) > MAX_KEYS:
            self.is_wide = True
            return
        for name in read or filter(is_sound, keys):
            for key in spellings(keys, name) if read else [name]:
                self.fields[name].add([record.get(key) for record in records], read.get(name, {}), depth)

    def absorb(self, later: "_KindCounts") -> None:
        self.kinds += later.kinds
        self.is_wide |= later.is_wide or len(self.fields.keys() | later.fields.keys()) > MAX_KEYS
        for name, counts in () if self.is_wide else later.fields.items():
            self.fields[name].absorb(counts)
        if later.items:
            self.items = self.items or _KindCounts()
            self.items.absorb(later.items)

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

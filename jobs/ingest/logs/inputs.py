"""Which columns of a file a mapping reads, and which fields inside them. What it does not read is never converted."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from longhist.jobs.config.sources import ITEM_COLUMNS, LOG_COLUMNS, Files, Source
from longhist.jobs.ingest.logs.log_file import UnreadableError

LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
NAME = r"`[^`]+`|\w+"
LIST_COLUMNS = ("context_features", "item_features", "text_embedding")

Fields = dict[str, "Fields"]
"""Names in lower case, each with the fields read inside it. With none, all of it is read."""


@dataclass(frozen=True)
class Inputs:
    fields: Fields
    words: Collection[str]  # every name in the mapping's SQL, at any depth
    implied: Collection[str]  # event columns that are read only because a column has their name
    lists: Collection[str]  # names that may well hold a list

    @classmethod
    def of(cls, settings: Files) -> Self:
        is_source = isinstance(settings, Source)
        sql = [*settings.columns.values(), getattr(settings, "where", None) or ""]
        fields = fields_in(sql)
        unmapped = [name for name in (LOG_COLUMNS if is_source else ITEM_COLUMNS) if name not in settings.columns]
        implied = {name for name in unmapped if name not in fields}
        lists = [settings.columns.get(name, name) for name in LIST_COLUMNS]
        lists += [expression for expression in sql if "explode" in expression.lower()]
        return cls(fields | {name: {} for name in implied}, words(sql) | implied, implied, words(lists))

    def narrow(self, types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
        """Only what is read. A record that merely has an event column's name, as GA4's `device` has, is not."""
        return {
            name: _narrow(kind, self.fields[name])
            for name, kind in types.items()
            if name in self.fields
            if not (name in self.implied and pa.types.is_nested(kind) and name not in (*LIST_COLUMNS, "puid"))
        }


def words(sql: Iterable[str]) -> set[str]:
    """Every name in some SQL that could be a column or a field, in lower case."""
    tokens = re.findall(rf"{LITERAL}|`([^`]+)`|\b(\w+)\b(?!\s*\()", " ; ".join(sql))
    return {(quoted or bare).lower() for quoted, bare in tokens if quoted or bare}


def fields_in(sql: Iterable[str]) -> Fields:
    """`a.b + a.c[0].d > size(e)` gives {"a": {"b": {}, "c": {"d": {}}}, "e": {}}."""
    text = re.sub(rf"{LITERAL}|(`[^`]+`)|\[\d+\]", lambda match: match[1] or "", " ; ".join(sql).lower())
    found = re.findall(rf"(?<![\w.`])((?>(?:{NAME})(?:\.(?:{NAME}))*))(?!\s*\()", text)
    return _tree([[name.strip("`") for name in re.findall(NAME, path)] for path in found])


def spellings(header: Iterable[str], name: str) -> list[str]:
    """The columns that `name` could mean. Case does not matter, and a space or a dash is as good as an underscore."""
    columns = list(header)
    exact = [column for column in columns if column.strip().lower() == name]
    return exact or [column for column in columns if _loosely(column) == _loosely(name)]


def count_named(header: Iterable[str], names: Iterable[str]) -> int:
    """How many of `names` have a spelling in `header`."""
    return len(set(map(_loosely, header)).intersection(map(_loosely, names)))


def match_columns(header: Sequence[str], wanted: Iterable[str]) -> dict[str, str]:
    names = {}
    for name in sorted(wanted):
        if len(found := spellings(header, name)) > 1:
            raise UnreadableError(f'it has {len(found)} columns named "{name}". Rename or drop all but one.')
        if found:
            names[name] = found[0]
    return names


def _tree(paths: Sequence[Sequence[str]]) -> Fields:
    below = {path[0]: [other[1:] for other in paths if other[0] == path[0]] for path in paths}
    return {name: _tree(rests) if all(rests) else {} for name, rests in below.items()}


def _narrow(kind: pa.DataType, fields: Fields) -> pa.DataType:
    if fields and pa.types.is_list(kind):
        return pa.list_(_narrow(kind.value_type, fields))
    if fields and pa.types.is_struct(kind):
        read = (field for field in kind if field.name.lower() in fields)
        return pa.struct({field.name: _narrow(field.type, fields[field.name.lower()]) for field in read})
    return kind


@functools.lru_cache(maxsize=1024)
def _loosely(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())

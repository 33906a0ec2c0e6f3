"""What a first look at a file finds, and the rows that reading it gives."""

import codecs
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from longhist.jobs.ingest.logs.discovery import LogFile
from longhist.jobs.storage import locate

MAX_ROW_CHARS = 2_000_000
SHOWN_CHARS = 200

# A noncharacter stands in for bytes that cannot be decoded, so that they cost their row and not the file.
UNDECODABLE = "\uffff"
MARK_UNDECODABLE = "longhist.mark"
codecs.register_error(MARK_UNDECODABLE, lambda error: (UNDECODABLE, getattr(error, "end", 0)))

# Columns that travel beside a file's own. A row with a reason is a reject; a row with a count closes its file.
DELIVERY, REASON, VALUE, ROWS = "__delivery", "__reason", "__value", "__rows"
NOTES = pa.schema({DELIVERY: pa.int64(), REASON: pa.string(), VALUE: pa.string(), ROWS: pa.int64()})

NOT_TEXT = "bytes that are not text in the source's `encoding`"


class UnreadableError(ValueError):
    """The file as a whole cannot be trusted."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    header: Sequence[str] = ()  # all of the file's columns, as it spells them
    names: Mapping[str, str] = field(default_factory=dict)  # the wanted ones: from our spelling to the file's
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))  # what the reader hands to Spark
    shape: Mapping[str, Any] = field(default_factory=dict)  # of nested JSON
    delimiter: str = ","
    skip_lines: int = 0
    has_rows: bool = True


def words(sql: Iterable[str]) -> set[str]:
    """Every name in some SQL that could be a column, in lower case."""
    tokens = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]+)`|\b(\w+)\b(?!\s*\()""", " ; ".join(sql))
    return {(quoted or bare).lower() for quoted, bare in tokens if quoted or bare}


def match_columns(header: Sequence[str], wanted: Collection[str]) -> dict[str, str]:
    """Headers match whatever their case, and a space or a dash is as good as an underscore."""
    names = {}
    for name in sorted(wanted):
        exact = [column for column in header if column.strip().lower() == name]
        found = exact or [column for column in header if _loosely(column) == _loosely(name)]
        if len(found) > 1:
            raise UnreadableError(f'it has {len(found)} columns named "{name}". Rename or drop all but one.')
        if found:
            names[name] = found[0]
    return names


def open_text(file: LogFile, encoding: str) -> io.TextIOWrapper:
    files, path = locate(file.uri)
    stream = files.open_input_stream(path, compression=file.compression)
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, MARK_UNDECODABLE)


def rejects(reason: str, values: Sequence[str]) -> pa.Table:
    shown = [value[:SHOWN_CHARS].replace(UNDECODABLE, "\ufffd") for value in values]
    return pa.table({REASON: pa.array([reason] * len(shown), pa.string()), VALUE: pa.array(shown, pa.string())})


def _loosely(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())

"""A log file on its way in, and the rows that reading it gives."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Protocol
from urllib.parse import unquote

import pyarrow as pa

from longhist.jobs.config.sources import Files

TASK_BYTES = 128 << 20
MAX_ROW_CHARS = 2_000_000
SHOWN_CHARS = 200
UNDECODABLE = "\uffff"  # stands in for bytes that cannot be decoded, so that they cost their row and not the file
NOT_TEXT = "bytes that are not text in the source's `encoding`"

# Columns beside a file's own. A row with a reason is a reject. A row with a count of rows ends a split of the file,
# and has a reason if reading broke off.
DELIVERY, REASON, VALUE, ROWS = "__delivery", "__reason", "__value", "__rows"
NOTES = pa.schema({DELIVERY: pa.int64(), REASON: pa.string(), VALUE: pa.string(), ROWS: pa.int64()})

COMPRESSIONS = {
    **dict.fromkeys([".gz", ".gzip"], "gzip"),
    **dict.fromkeys([".zst", ".zstd"], "zstd"),
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".snappy": "snappy",
    ".deflate": "deflate",
}
TEXT_FORMATS = ("csv", "tsv", "jsonl")
COMPRESSION_RATIO = 5
TABLE_ROW_BYTES = 200


class UnreadableError(ValueError):
    """The file as a whole cannot be trusted."""


@dataclass(frozen=True)
class Split:
    """One of `count` shares of a file, which different tasks read."""

    index: int = 0
    count: int = 1

    def of(self, length: int) -> range:
        return range(length * self.index // self.count, length * (self.index + 1) // self.count)


class TableData(Protocol):
    """How to read one data file of a Delta or Iceberg table: in the table's schema, and without deleted rows."""

    @property
    def schema(self) -> pa.Schema: ...

    def read(self, file: "LogFile", columns: Collection[str], split: Split) -> Iterator[pa.Table]: ...


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a file must be read with."""

    header: Sequence[str] = ()  # all of the file's columns, as it spells them
    names: Mapping[str, str] = field(default_factory=dict)  # those that the mapping uses: our spelling to the file's
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # of those, by our spelling
    constants: Mapping[str, str | None] = field(default_factory=dict)  # columns that come from folder names
    delimiter: str = ","
    skip_lines: int = 0
    has_rows: bool = True
    can_split: bool = False


@dataclass(frozen=True, kw_only=True)
class LogFile:
    """A file of a source, or a partition of a table. Listing fills in the first fields, and `examine` the rest."""

    uri: str
    name: str  # as the ledger and messages have it
    size: int
    modified_at: int  # in a table, a number for the version that it was listed in
    format: str | None  # as in the config; or "table" for a partition, or "gone" for what has left a table
    settings: Files
    source: str = ""
    below_root: str = ""  # the end of its name: the part below the folder where the source's files begin
    table: TableData | None = None
    sample: int | None = None  # read only this many rows

    content: str = ""  # a hash
    supersedes: frozenset[str] = frozenset()  # earlier contents of this file, all of whose rows are still there
    layout: Layout = field(default_factory=Layout)
    cause: str | None = None  # why it cannot land
    catalog: Sequence["LogFile"] = ()  # what its items are looked up in
    delivery: int = 0

    @property
    def is_of_table(self) -> bool:
        return self.format in ("delta", "iceberg", "table", "gone")

    @property
    def compression(self) -> str | None:
        named = self.settings.compression or COMPRESSIONS.get(PurePosixPath(self.uri).suffix.lower())
        return named if self.format in TEXT_FORMATS and named != "none" else None

    @property
    def is_plain_utf8(self) -> bool:
        """Whether its lines can be found from any byte on."""
        return not self.compression and self.settings.encoding == "utf-8"

    @property
    def splits(self) -> list[Split]:
        """A share for each task, for a file whose format allows it."""
        count = 1 if self.sample else 1 + self.size // TASK_BYTES
        return [Split(index, count) for index in range(count)]

    @property
    def folder_values(self) -> dict[str, str | None]:
        """The columns that folders such as `dt=2027-01-31` stand for."""
        pairs = (folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder)
        return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def text_bytes(files: Iterable[LogFile]) -> int:
    """Roughly what they would take as plain text."""

    def expansion(file: LogFile) -> int:
        if file.format == "table":  # its size is in rows
            return TABLE_ROW_BYTES
        return 1 if file.format in TEXT_FORMATS and not file.compression else COMPRESSION_RATIO

    return sum(file.size * expansion(file) for file in files)


def rejects(reason: str, values: Sequence[str]) -> pa.Table:
    shown = [value[:SHOWN_CHARS].replace(UNDECODABLE, "\ufffd").encode(errors="replace") for value in values]
    return pa.table({REASON: pa.array([reason] * len(shown), pa.string()), VALUE: pa.array(shown, pa.string())})

"""Reading a file of any format. Every row comes out, as itself or as a reject, or else the file gets a cause."""

import hashlib
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from types import ModuleType

import pyarrow as pa

from longhist.jobs.ingest.logs import avro, columnar, delimited, jsonlines
from longhist.jobs.ingest.logs.inputs import Inputs, match_columns
from longhist.jobs.ingest.logs.log_file import DELIVERY, NOTES, REASON, ROWS, Layout, LogFile, Split, UnreadableError
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.logs.streams import READ_BYTES, open_bytes
from longhist.jobs.ingest.logs.survey import Survey

READERS: dict[str | None, ModuleType] = {
    **dict.fromkeys(["csv", "tsv"], delimited),
    **dict.fromkeys(["parquet", "orc", "delta", "iceberg"], columnar),
    "jsonl": jsonlines,
    "avro": avro,
}
SURVEYED = ("jsonl", "avro")  # only their records tell what fields they have
PARSE_ERRORS = (UnreadableError, OSError, UnicodeError, pa.ArrowException)


def examine(file: LogFile, earlier_sizes: Collection[int] = (), surveyed: Survey | None = None) -> LogFile:
    """With its content and layout, or the cause if it has none. It may have grown from one of the `earlier_sizes`.

    `surveyed` is given if other tasks have done that part.
    """
    if file.format in ("table", "gone"):  # listing has found both
        return file
    try:
        has_quotes = False
        if not file.content:
            digests, has_quotes = _digests(file, earlier_sizes)
            file = replace(file, content=digests.pop(file.size), supersedes=frozenset(digests.values()))
        if not file.size:
            return replace(file, layout=Layout(has_rows=False))
        if file.format not in READERS:
            raise UnreadableError(
                "its name does not tell its format. Set `format`: csv, tsv, jsonl, parquet, orc or avro."
            )
        inputs = Inputs.of(file.settings)
        if file.format in SURVEYED:
            surveyed = surveyed or survey(file, Split())
            if surveyed.cause:
                raise UnreadableError(surveyed.cause)
            layout: Layout = READERS[file.format].layout(file, inputs, surveyed)
        else:
            layout = READERS[file.format].layout(file, inputs)
        if READERS[file.format] is delimited and has_quotes and file.settings.quoted:
            layout = replace(layout, can_split=False)  # a line break may be inside a value
        folders = {} if file.table else file.folder_values
        in_folders = match_columns(list(folders), inputs.fields.keys() - layout.types.keys())
        constants = {name: folders[key] for name, key in in_folders.items()}
        types = {**layout.types, **dict.fromkeys(constants, pa.string())}
        return replace(file, layout=replace(layout, types=types, constants=constants))
    except PARSE_ERRORS as error:
        return replace(file, cause=_cause(error))


def survey(file: LogFile, split: Split) -> Survey:
    try:
        found: Survey = READERS[file.format].survey(file, Inputs.of(file.settings), split)
    except PARSE_ERRORS as error:
        return Survey(_cause(error))
    return found


def read(file: LogFile, types: Types, split: Split) -> Iterator[pa.Table]:
    """Rows and rejects with the columns of `schema_for(types)`, then a row that counts them.

    A file that already has a cause is only counted.
    """
    count, cause, schema = 0, None, schema_for(types)
    try:
        if file.layout.has_rows and file.layout.header:
            own = {name: kind for name, kind in types.items() if name not in file.layout.constants}
            counted = replace(file, layout=replace(file.layout, names={})) if file.cause else file
            for rows in READERS[file.format].read(counted, {} if file.cause else own, split):
                rows = rows[: file.sample - count] if file.sample else rows
                count += len(rows)
                if len(rows) and not file.cause:
                    yield _conform(rows, file, schema)
                if count == file.sample:
                    break
    except PARSE_ERRORS as error:
        cause = _cause(error)
    yield _conform(pa.table({ROWS: [count], REASON: pa.array([cause], pa.string())}), file, schema)


def schema_for(types: Types) -> pa.Schema:
    return pa.schema([*((name, _without_large(kind)) for name, kind in types.items()), *NOTES])


def _conform(rows: pa.Table, file: LogFile, schema: pa.Schema) -> pa.Table:
    constants = {**file.layout.constants, DELIVERY: file.delivery}
    columns = [
        rows[column.name]
        if column.name in rows.column_names
        else pa.repeat(pa.scalar(constants.get(column.name), column.type), len(rows))
        for column in schema
    ]
    return pa.table(columns, schema=schema)


def _without_large(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_without_large(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _without_large(field.type) for field in kind})
    return pa.string() if pa.types.is_large_string(kind) else kind


def _digests(file: LogFile, sizes: Collection[int]) -> tuple[dict[int, str], bool]:
    """The hash of the file when cut at each of `sizes`, and whole; and whether it has a quote."""
    digests, digest, has_quotes = {}, hashlib.sha256(), False
    with open_bytes(file) as stored:
        for size in sorted({size for size in sizes if size < file.size} | {file.size}):
            while block := stored.read(min(size - stored.tell(), READ_BYTES)):
                digest.update(block)
                has_quotes = has_quotes or b'"' in block
            digests[size] = digest.hexdigest()[:32]
    return digests, has_quotes


def _cause(error: Exception) -> str:
    if isinstance(error, UnreadableError):
        return str(error)
    detail = re.sub(r"\s+", " ", str(error)).strip().encode(errors="replace").decode()
    return f"it is cut off, damaged or still being written ({detail}). Deliver it again, whole."

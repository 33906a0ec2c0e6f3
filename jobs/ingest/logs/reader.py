"""Files to DataFrames. pyarrow parses on the executors: it accounts for every row, and needs no Hadoop jars."""

import functools
import hashlib
import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from longhist.jobs.config.sources import Files
from longhist.jobs.ingest.logs import columnar, delimited, jsonlines
from longhist.jobs.ingest.logs.discovery import LogFile
from longhist.jobs.ingest.logs.jsonlines import LINE
from longhist.jobs.ingest.logs.layout import (
    DELIVERY,
    NOTES,
    REASON,
    ROWS,
    SHOWN_CHARS,
    VALUE,
    Layout,
    UnreadableError,
    match_columns,
)
from longhist.jobs.storage import locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

READERS: dict[str | None, ModuleType] = {"csv": delimited, "tsv": delimited, "jsonl": jsonlines, "parquet": columnar}
TASK_BYTES = 128 << 20
READ_ERRORS = (UnreadableError, OSError, UnicodeError, pa.ArrowException)


@dataclass(frozen=True)
class Log:
    """A file that has been looked at."""

    file: LogFile
    settings: Files
    content: str = ""
    prefixes: Mapping[int, str] = field(default_factory=dict)  # what `content` would be, cut at these sizes
    layout: Layout = field(default_factory=Layout)
    folder_values: Mapping[str, str | None] = field(default_factory=dict)
    cause: str | None = None  # why it cannot land
    delivery: int = 0

    @property
    def shape(self) -> dict[str, Any]:
        return dict.fromkeys([*self.layout.names, *self.folder_values], "text") | dict(self.layout.shape)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.layout.schema, *((name, pa.string()) for name in self.folder_values), *NOTES])


def survey(file: LogFile, settings: Files, wanted: Collection[str], earlier_sizes: Collection[int] = ()) -> Log:
    log = Log(file, settings)
    try:
        digests = _digests(file, earlier_sizes)
        log = replace(log, content=digests.pop(file.size), prefixes=digests)
        if not file.size:
            return replace(log, layout=Layout(has_rows=False))
        if file.format not in READERS:
            raise UnreadableError("its name does not tell its format. Set `format` to csv, tsv, jsonl or parquet.")
        layout: Layout = READERS[file.format].survey(file, settings, wanted)
        in_folders = match_columns(list(file.folder_values), set(wanted) - set(layout.names))
        return replace(
            log, layout=layout, folder_values={name: file.folder_values[key] for name, key in in_folders.items()}
        )
    except READ_ERRORS as error:
        return replace(log, cause=_cause(error))


def read(log: Log) -> Iterator[pa.Table]:
    """The file's rows and rejects, then one row that counts them, with the cause if reading broke off."""
    count, cause = 0, None
    try:
        if log.layout.has_rows and log.layout.header:
            for rows in READERS[log.file.format].read(log.file, log.settings, log.layout):
                count += len(rows)
                if len(rows) and not log.cause:
                    yield _conform(rows, log)
    except READ_ERRORS as error:
        cause = _cause(error)
    yield _conform(pa.table({ROWS: [count], REASON: pa.array([cause], pa.string())}), log)


def frame(session: "SparkSession", logs: Sequence[Log], known: Mapping[str, Any]) -> "DataFrame":
    """The rows of files with one schema. A column that is `known` from the source's other files is null."""
    from pyspark.sql import functions as F
    from pyspark.sql.pandas.types import from_arrow_schema

    size = sum(log.file.size for log in logs)
    tasks = _deal(logs, max(session.sparkContext.defaultParallelism, size // TASK_BYTES))

    def read_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for task in batch["id"].to_pylist():
                for log in tasks[task]:
                    for rows in read(log):
                        yield from rows.combine_chunks().to_batches()

    schema = from_arrow_schema(logs[0].schema, prefer_timestamp_ntz=True)
    rows = session.range(0, len(tasks), 1, len(tasks)).mapInArrow(read_task, schema)
    if LINE in schema.names and known:
        rows = _parse_json(rows, logs[0], known)
    absent = sorted(set(known) - set(rows.columns))
    return rows.withColumns({name: F.lit(None) for name in absent}) if absent else rows


def by_schema(logs: Iterable[Log]) -> list[list[Log]]:
    groups: dict[object, list[Log]] = {}
    for log in logs:
        spelling = frozenset(log.layout.names.items()) if log.file.format == "jsonl" else None
        groups.setdefault((log.schema, spelling), []).append(log)
    return list(groups.values())


def widest(shapes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return dict(functools.reduce(jsonlines.widen, shapes, {}))


def _parse_json(lines: "DataFrame", log: Log, known: Mapping[str, Any]) -> "DataFrame":
    from pyspark.sql import functions as F
    from pyspark.sql.pandas.types import from_arrow_schema

    keys = {name: log.layout.names.get(name, name) for name in known if name not in log.folder_values}
    fields = {key: jsonlines.arrow_type(known[name]) for name, key in keys.items()} | {"__corrupt": pa.string()}
    parsed = F.from_json(LINE, from_arrow_schema(pa.schema(fields)), {"columnNameOfCorruptRecord": "__corrupt"})
    row = F.col("__row")
    corrupt = row["__corrupt"].isNotNull() | ~F.col(LINE).startswith("{")
    return lines.withColumn("__row", parsed).withColumns(
        {name: row[key] for name, key in keys.items()}
        | {
            REASON: F.when(corrupt, jsonlines.NOT_JSON).otherwise(F.col(REASON)),
            VALUE: F.when(corrupt, F.substring(LINE, 1, SHOWN_CHARS)).otherwise(F.col(VALUE)),
        }
    )


def _conform(rows: pa.Table, log: Log) -> pa.Table:
    constants = {**log.folder_values, DELIVERY: log.delivery}
    columns = [
        rows[column.name]
        if column.name in rows.column_names
        else pa.repeat(pa.scalar(constants.get(column.name), column.type), len(rows))
        for column in log.schema
    ]
    return pa.table(columns, schema=log.schema)


def _deal(logs: Sequence[Log], hands: int) -> list[list[Log]]:
    tasks: list[tuple[int, int, list[Log]]] = [(0, number, []) for number in range(min(hands, len(logs)))]
    for log in sorted(logs, key=lambda log: -log.file.size):
        size, number, held = tasks[0]
        heapq.heapreplace(tasks, (size + log.file.size + 1, number, [*held, log]))
    return [held for _, _, held in tasks]


def _digests(file: LogFile, sizes: Collection[int]) -> dict[int, str]:
    files, path = locate(file.uri)
    digests, digest, done = {}, hashlib.sha256(), 0
    with files.open_input_stream(path, compression=None) as stream:
        for size in sorted({size for size in sizes if size < file.size} | {file.size}):
            while block := stream.read(min(size - done, 4 << 20)):
                digest.update(block)
                done += len(block)
            digests[size] = digest.hexdigest()[:32]
    return digests


def _cause(error: Exception) -> str:
    if isinstance(error, UnreadableError):
        return str(error)
    return f"it is cut off, damaged or still being written ({error}). Deliver it again, whole."

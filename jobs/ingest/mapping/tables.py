"""A table or view of Spark's catalog. Each partition stands for a file; with no partitions, each UTC day does.

A partition's content is a hash of the columns that the mapping reads, and the time of its newest row. If the rows up to
that time still have that hash later on, the partition has only grown.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from urllib.parse import unquote

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_type

from longhist.jobs import storage
from longhist.jobs.config.sources import Source
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.logs.columnar import layout_of
from longhist.jobs.ingest.logs.inputs import Inputs, match_columns
from longhist.jobs.ingest.logs.log_file import DELIVERY, NOTES, ROWS, Layout, LogFile, UnreadableError
from longhist.jobs.ingest.mapping import sql
from longhist.jobs.warehouse.ledger import Delivery

PARTITION, TIME = "__partition", "__time"
# In these, a partition whose files are as they were has the rows that it had. Delta and Iceberg keep deletes apart.
PLAIN_PROVIDERS = ("parquet", "orc", "csv", "json", "avro", "hive")
EXACT_TIMES = dict.fromkeys(["timestampFormat", "timestampNTZFormat"], "yyyy-MM-dd'T'HH:mm:ss.SSSSSS")


def list_partitions(session: SparkSession, name: str, source: Source, read: Mapping[str, Delivery]) -> list[LogFile]:
    """`read` has each partition's last delivery under this mapping. Those whose files are unchanged are not scanned."""
    try:
        layout = _layout(session.table(str(source.table)), source)
        rows = _rows(session, name, source, layout)
        stamps = _file_stamps(session, source)
    except (AnalysisException, UnreadableError, sql.MappingError) as error:
        cause = str(error).partition(" SQLSTATE")[0]
        raise UsageError(f"sources.{name}.table: {source.table} cannot be read: {cause}") from None

    def partition(named: str, size: int, content: str, supersedes: Collection[str] = ()) -> LogFile:
        return LogFile(
            uri=source.path,
            name=named,
            size=size,
            modified_at=stamps.get(named, 0),
            format="table",
            settings=source,
            content=content,
            supersedes=frozenset(supersedes),
            layout=layout,
        )

    unchanged = [named for named, stamp in stamps.items() if named in read and read[named].modified_at == stamp]
    newest = {named: int(old.content.partition("@")[2] or 0) for named, old in read.items()}
    row_hash = F.xxhash64(F.to_json(F.struct(*(f"`{each}`" for each in layout.names)), EXACT_TIMES)).cast("decimal(38)")
    hashes = (
        rows.where(~_among(unchanged))
        .join(_lookup(session, newest, "__newest"), PARTITION, "left")
        .groupBy(PARTITION)
        .agg(
            F.count("*").alias("rows"),
            F.concat_ws("@", F.sum(row_hash), F.max(TIME)).alias("content"),
            F.concat_ws("@", F.sum(F.when(F.col(TIME) <= F.col("__newest"), row_hash)), F.max("__newest")).alias("old"),
        )
    )
    found = [partition(row[PARTITION], row["rows"], row["content"], [row["old"]]) for row in hashes.collect()]
    found += [partition(named, read[named].size, read[named].content) for named in unchanged]
    return sorted(found, key=lambda file: file.name)


def frame(session: SparkSession, files: Sequence[LogFile]) -> DataFrame:
    """As `frames.frame` gives for files."""
    first = files[0]
    assert isinstance(first.settings, Source)
    rows = _rows(session, first.source, first.settings, first.layout).where(_among([file.name for file in files]))
    rows = rows.limit(first.sample * len(files)) if first.sample else rows
    deliveries = _lookup(session, {file.name: file.delivery for file in files}, DELIVERY)
    rows = rows.join(deliveries, PARTITION, "inner").drop(PARTITION, TIME)
    sizes = pa.Table.from_pylist([{DELIVERY: file.delivery, ROWS: file.size} for file in files], NOTES)
    counts = session.createDataFrame(sizes, from_arrow_schema(NOTES))
    if first.sample:
        counts = counts.drop(ROWS).join(rows.groupBy(DELIVERY).agg(F.count("*").alias(ROWS)), DELIVERY, "inner")
    return rows.unionByName(counts, allowMissingColumns=True)


def _layout(table: DataFrame, source: Source) -> Layout:
    inputs = Inputs.of(source)
    used = match_columns(table.columns, inputs.fields).values()
    types = [
        (each.name, to_arrow_type(each.dataType, timezone="UTC") if each.name in used else pa.null())
        for each in table.schema
    ]
    return layout_of(pa.schema(types), inputs)


def _rows(session: SparkSession, name: str, source: Source, layout: Layout) -> DataFrame:
    """The mapping's inputs, each row's partition, and its time in microseconds, or 0."""
    inputs = [F.col(f"`{column}`").alias(ours) for ours, column in layout.names.items()]
    levels = [
        F.concat(F.lit(f"{column}="), F.coalesce(F.col(f"`{column}`").cast("string"), F.lit("null")))
        for column in _partition_columns(session, source)
    ]
    rows = session.table(str(source.table)).select(*inputs, F.concat_ws("/", *levels).alias(PARTITION))
    origin = sql.Origin(f"sources.{name}", layout.header)
    timestamp = {"timestamp": source.columns.get("timestamp", "`timestamp`")}
    rows, _ = sql.convert(sql.apply(rows, timestamp, origin), timestamp, origin, source.timestamp_format)
    micros = F.coalesce(F.unix_micros(sql.typed("timestamp")), F.lit(0))
    day = F.date_from_unix_date(F.call_function("div", micros, F.lit(86_400_000_000)).cast("int")).cast("string")
    named = F.concat(F.lit(f"{source.table}/"), F.col(PARTITION) if levels else day)
    return rows.select(*(f"`{ours}`" for ours in layout.names), named.alias(PARTITION), micros.alias(TIME))


def _partition_columns(session: SparkSession, source: Source) -> list[str]:
    return [column.name for column in session.catalog.listColumns(str(source.table)) if column.isPartition]


def _file_stamps(session: SparkSession, source: Source) -> dict[str, int]:
    """For each partition whose files can be listed, a number that changes when they do."""
    session.catalog.refreshTable(str(source.table))
    described = session.sql("DESCRIBE TABLE EXTENDED IDENTIFIER(:name)", args={"name": source.table}).collect()
    columns = _partition_columns(session, source)
    if not columns or not any(row[0] == "Provider" and row[1].lower() in PLAIN_PROVIDERS for row in described):
        return {}
    stamps: dict[str, list[object]] = defaultdict(list)
    folders = {unquote(uri).rpartition("/")[0] for uri in session.table(str(source.table)).inputFiles()}
    for folder in sorted(folders):
        uri = folder.replace("s3a://", "s3://", 1).removeprefix("file://")
        levels = [unquote(level) for level in uri.split("/")[-len(columns) :]]
        if [level.partition("=")[0] for level in levels] != columns or not uri.startswith(("/", "s3://", "gs://")):
            return {}
        named = "/".join([str(source.table), *levels])
        stamps[named] += sorted((info.path, info.size, info.mtime_ns) for info in storage.listing(uri) if info.is_file)
    digests = {named: hashlib.sha256(repr(files).encode()).digest() for named, files in stamps.items() if files}
    return {named: int.from_bytes(digest[:7]) for named, digest in digests.items()}


def _among(names: Sequence[str]) -> Column:
    """A condition on partition columns alone, so that Spark opens no other partition."""
    return F.array_contains(F.from_json(F.lit(json.dumps(names)), "array<string>"), F.col(PARTITION))


def _lookup(session: SparkSession, numbers: Mapping[str, int], column: str) -> DataFrame:
    schema = pa.schema({PARTITION: pa.string(), column: pa.int64()})
    return F.broadcast(session.createDataFrame(pa.table([list(numbers), list(numbers.values())], schema=schema)))

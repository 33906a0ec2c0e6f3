"""The Spark job that takes surveyed files to Parquet files of events and rejects."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from longhist.jobs.config import Config
from longhist.jobs.config.section import nearest
from longhist.jobs.config.sources import Source
from longhist.jobs.errors import JobError
from longhist.jobs.ingest.logs import mapping, reader
from longhist.jobs.ingest.logs.landing import FACTS, ORDER, Landing, Tally, results
from longhist.jobs.ingest.logs.layout import words
from longhist.jobs.ingest.logs.reader import Log
from longhist.jobs.ingest.logs.survey import Arrivals
from longhist.jobs.warehouse.parquet import DataFile

FUTURE = timedelta(days=1)
PARTITION_BYTES = 48 << 20  # of text; as Spark's rows it is four times that, and should sort in memory
COMPRESSION_RATIO = 5
BROADCAST_BYTES = 16 << 20

# Null in any of these would change who did what, so a table that lacks their inputs is not read as if it had blanks.
ESSENTIAL = ("timestamp", "puid", "surface", "event_id", "clicked", "impression_id", "item_id")


def run(
    session: SparkSession, config: Config, arrivals: Sequence[Arrivals], landing: Landing
) -> tuple[list[DataFile], dict[int, Tally]]:
    frames, causes = [], dict[int, str]()
    for source in arrivals:
        for logs, rows in _frames(session, config, source):
            frames.append(rows)
            causes |= {log.delivery: log.cause for log in logs if log.cause}

    size = sum(
        log.file.size * (COMPRESSION_RATIO if log.file.compression or log.file.format == "parquet" else 1)
        for source in arrivals
        for log in source.logs
    )
    cores = session.sparkContext.defaultParallelism
    partitions = cores * (1 + size // (cores * PARTITION_BYTES))
    facts = (
        functools.reduce(DataFrame.union, frames)
        .withColumn(ORDER, F.expr("shiftleft(slot, 31) | (coalesce(key, 0) & 2147483647)"))
        .repartitionById(partitions, F.expr(f"int(shiftright(slot * {partitions}, 32))"))
        .sortWithinPartitions(ORDER)
        .mapInArrow(landing.write, from_arrow_schema(FACTS))
    )
    files, tallies = results(facts.toArrow())
    for delivery, cause in causes.items():
        tallies[delivery].cause = cause
    return files, tallies


def catalog_table(session: SparkSession, source: Source, table: str, catalog: Sequence[Log]) -> pa.Table:
    try:
        items = _items(session, source, table, catalog)
    except mapping.MappingError as error:
        raise JobError(f"{table}: {error}") from None
    assert items is not None
    sound = items.where(F.col("item_id").isNotNull() & F.col("item")[mapping.FAULT].isNull())
    return sound.select("item_id", "item.*").drop(mapping.FAULT).toArrow()


def _frames(session: SparkSession, config: Config, arrivals: Arrivals) -> Iterator[tuple[list[Log], DataFrame]]:
    source, table = config.sources[arrivals.source], f"sources.{arrivals.source}"
    checked = [replace(log, cause=log.cause or _lacks(log, source, table, arrivals.shape)) for log in arrivals.logs]
    idle = [log for log in checked if log.cause or not log.layout.has_rows]
    for logs in reader.by_schema(log for log in checked if not log.cause and log.layout.has_rows):
        try:
            items = _items(session, source, table, arrivals.catalog)
            raw = reader.frame(session, logs, arrivals.shape)
            origin = mapping.Origin(table, logs[0].layout.header)
            yield logs, mapping.map_events(raw, source, origin, items, config.surfaces, datetime.now(UTC) + FUTURE)
        except mapping.MappingError as error:
            idle += [replace(log, cause=str(error)) for log in logs]
    for logs in reader.by_schema(idle):
        yield logs, mapping.only_counts(reader.frame(session, logs, {}))


def _items(session: SparkSession, source: Source, table: str, catalog: Sequence[Log]) -> DataFrame | None:
    """One row for each item. Of several, the last file's counts."""
    if source.catalog is None:
        return None
    shape = reader.widest(log.shape for log in catalog)
    frames = [
        mapping.map_items(
            reader.frame(session, logs, shape),
            source.catalog,
            mapping.Origin(f"{table}.catalog", logs[0].layout.header),
        )
        for logs in reader.by_schema(catalog)
    ]
    items = functools.reduce(DataFrame.union, frames).groupBy("item_id").agg(F.max("entry")["item"].alias("item"))
    return F.broadcast(items) if sum(log.file.size for log in catalog) < BROADCAST_BYTES else items


def _lacks(log: Log, source: Source, table: str, known: Mapping[str, Any]) -> str | None:
    if log.file.format == "jsonl" or not log.layout.has_rows:
        return None  # JSON leaves out what is null
    essential = words([source.where or "", *(source.columns.get(name, "") for name in ESSENTIAL)])
    for name in sorted(essential & set(known) - set(log.shape)):
        return (
            f'it has no column "{name}", which other files of {table} have. {nearest(name, log.layout.header)}\n'
            "Mend the file, or give such files a source of their own."
        )
    return None

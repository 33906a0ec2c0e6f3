"""The Spark job that takes examined files to Parquet files of events and rejects."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from longhist.jobs.config import Config
from longhist.jobs.ingest.logs.log_file import ROWS, TEXT_FORMATS, LogFile
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.mapping import tables
from longhist.jobs.ingest.mapping.events import map_events, only_counts
from longhist.jobs.ingest.mapping.frames import by_types, frame
from longhist.jobs.ingest.mapping.items import items_frame
from longhist.jobs.ingest.mapping.landing import FACT_KEYS, FACT_TOTALS, FACTS, ORDER, Landing, Tally, results
from longhist.jobs.ingest.mapping.sql import MappingError, Origin
from longhist.jobs.ingest.spark import cores
from longhist.jobs.warehouse.parquet import DataFile

ORDER_SQL = "shiftleft(slot, 31) | (coalesce(key, 0) & 2147483647)"
FUTURE = timedelta(days=1)
PARTITION_BYTES = 48 << 20  # of text; as Spark's rows it is four times that, and should sort in memory
COMPRESSION_RATIO = 5
TABLE_ROW_BYTES = 200
BATCH_BYTES = 16 << 20  # that Spark hands to Python at once
BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"


def run(
    session: SparkSession, config: Config, files: Sequence[LogFile], known: Mapping[str, Types], landing: Landing
) -> tuple[list[DataFile], dict[int, Tally]]:
    """`known` has each source's types. A time zone holds for a whole Spark job, so each gets its own."""
    by_zone: dict[str, dict[str, list[LogFile]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        by_zone[config.sources[file.source].timezone][file.source].append(file)
    widest = max(
        file.layout.row_bytes + max((each.layout.row_bytes for each in file.catalog), default=0) for file in files
    )
    batch_rows = min(int(session.conf.get(BATCH_ROWS) or 0), 1 + BATCH_BYTES // max(widest, 1))

    facts, causes = [], dict[int, str]()
    for zone, sources in by_zone.items():
        with _settings(session, {"spark.sql.session.timeZone": zone, BATCH_ROWS: str(batch_rows)}):
            frames = []
            for name, own in sources.items():
                for group, rows in _frames(session, config, own, known[name]):
                    frames.append(rows)
                    causes |= {file.delivery: file.cause for file in group if file.cause}
            size = sum(_text_bytes(file) for own in sources.values() for file in own)
            rows = functools.reduce(DataFrame.union, frames).withColumn(ORDER, F.expr(ORDER_SQL))
            facts.append(_land_here(rows, landing) if files[0].sample else _land(rows, size, landing))
    written, tallies = results(pa.concat_tables(facts))
    for delivery, cause in causes.items():
        tallies[delivery].cause = cause
    return written, tallies


def _frames(
    session: SparkSession, config: Config, files: Sequence[LogFile], known: Types
) -> Iterator[tuple[list[LogFile], DataFrame]]:
    """Of one source."""
    source, section = config.sources[files[0].source], f"sources.{files[0].source}"
    refused = [file for file in files if file.cause]
    for types, group in by_types((file for file in files if not file.cause), known):
        try:
            items = items_frame(session, section, group[0].catalog) if source.catalog else None
            raw = tables.frame(session, group) if source.table else frame(session, group, types)
            origin = Origin(section, group[0].layout.header)
            yield group, map_events(raw, source, origin, items, config.surfaces, datetime.now(UTC) + FUTURE)
        except MappingError as error:
            refused += [replace(file, cause=str(error)) for file in group]
    if refused and source.table:
        yield refused, only_counts(tables.frame(session, refused).where(F.col(ROWS).isNotNull()))
    elif refused:
        yield refused, only_counts(frame(session, refused, {}))


def _land(rows: DataFrame, size: int, landing: Landing) -> pa.Table:
    """Shuffle by user, sort, write; and add up the executors' counts before they reach the driver."""
    tasks = cores(rows.sparkSession)
    partitions = tasks * (1 + size // (tasks * PARTITION_BYTES))
    facts = (
        rows.repartitionById(partitions, F.expr(f"int(shiftright(slot * {partitions}, 32))"))
        .sortWithinPartitions(ORDER)
        .mapInArrow(landing.write, from_arrow_schema(FACTS))
    )
    totals = (F.call_function(function, F.col(name)).alias(name) for name, function in FACT_TOTALS.items())
    return facts.repartition(tasks, *FACT_KEYS).groupBy(*FACT_KEYS).agg(*totals).toArrow().cast(FACTS)


def _land_here(rows: DataFrame, landing: Landing) -> pa.Table:
    """A sample is written to a folder of the driver's, which executors may not reach."""
    return pa.Table.from_batches(landing.write(rows.toArrow().sort_by(ORDER).combine_chunks().to_batches()), FACTS)


def _text_bytes(file: LogFile) -> int:
    if file.format == "table":
        return file.size * TABLE_ROW_BYTES
    return file.size * (1 if file.format in TEXT_FORMATS and not file.compression else COMPRESSION_RATIO)


@contextlib.contextmanager
def _settings(session: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    before = {key: str(session.conf.get(key)) for key in settings}
    try:
        for key, value in settings.items():
            session.conf.set(key, value)
        yield
    finally:
        for key, value in before.items():
            session.conf.set(key, value)

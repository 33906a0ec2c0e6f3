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
from longhist.jobs.ingest.logs.log_file import ROWS, LogFile, text_bytes
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.mapping import tables
from longhist.jobs.ingest.mapping.events import map_events, only_counts
from longhist.jobs.ingest.mapping.frames import by_types, frame
from longhist.jobs.ingest.mapping.items import items_frame
from longhist.jobs.ingest.mapping.landing import ORDER, Landing
from longhist.jobs.ingest.mapping.padding import padded
from longhist.jobs.ingest.mapping.sql import MappingError, Origin
from longhist.jobs.ingest.mapping.tally import FACT_KEYS, FACT_TOTALS, FACTS, Tally, results
from longhist.jobs.ingest.spark import cores, task_count
from longhist.jobs.warehouse.parquet import DataFile

ORDER_SQL = "shiftleft(slot, 31) | (coalesce(key, 0) & 2147483647)"
FUTURE = timedelta(days=1)
PARTITION_BYTES = 48 << 20  # of text; as Spark's rows it is four times that, and should sort in memory
TIME_ZONE = "spark.sql.session.timeZone"


def run(
    session: SparkSession, config: Config, files: Sequence[LogFile], known: Mapping[str, Types], landing: Landing
) -> tuple[list[DataFile], dict[int, Tally]]:
    """`known` has each source's types. A time zone holds for a whole Spark job, so each gets its own."""
    by_zone: dict[str, dict[str, list[LogFile]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        by_zone[config.sources[file.source].timezone][file.source].append(file)

    facts, causes = [], dict[int, str]()
    for zone, sources in by_zone.items():
        with _time_zone(session, zone):
            frames = []
            for name, own in sources.items():
                for group, rows in _frames(session, config, own, known[name]):
                    frames.append(padded(rows.withColumn(ORDER, F.expr(ORDER_SQL))))
                    causes |= {file.delivery: file.cause for file in group if file.cause}
            size = sum(map(text_bytes, sources.values()))
            rows = functools.reduce(DataFrame.union, frames)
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
    partitions = task_count(rows.sparkSession, size, PARTITION_BYTES)
    facts = (
        rows.repartitionById(partitions, F.expr(f"int(shiftright(slot * {partitions}, 32))"))
        .sortWithinPartitions(ORDER)
        .mapInArrow(landing.write, from_arrow_schema(FACTS))
    )
    totals = (F.call_function(function, F.col(name)).alias(name) for name, function in FACT_TOTALS.items())
    by_key = facts.repartition(cores(rows.sparkSession), *FACT_KEYS).groupBy(*FACT_KEYS)
    return by_key.agg(*totals).toArrow().cast(FACTS)


def _land_here(rows: DataFrame, landing: Landing) -> pa.Table:
    """A sample is written to a folder of the driver's, which executors may not reach."""
    return pa.Table.from_batches(landing.write(rows.toArrow().sort_by(ORDER).combine_chunks().to_batches()), FACTS)


@contextlib.contextmanager
def _time_zone(session: SparkSession, zone: str) -> Iterator[None]:
    before = str(session.conf.get(TIME_ZONE))
    session.conf.set(TIME_ZONE, zone)
    try:
        yield
    finally:
        session.conf.set(TIME_ZONE, before)

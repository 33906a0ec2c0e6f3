"""A source's catalog as a DataFrame of items."""

import functools
from collections.abc import Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from longhist.jobs.config.sources import ITEM_COLUMNS
from longhist.jobs.errors import JobError
from longhist.jobs.ingest.logs.inputs import Inputs
from longhist.jobs.ingest.logs.log_file import DELIVERY, LogFile
from longhist.jobs.ingest.logs.shapes import known_types, shape_of
from longhist.jobs.ingest.mapping import sql
from longhist.jobs.ingest.mapping.frames import by_types, frame
from longhist.jobs.ingest.mapping.sql import FAULT, MappingError, Origin

BROADCAST_BYTES = 16 << 20


def items_frame(session: SparkSession, section: str, files: Sequence[LogFile]) -> DataFrame:
    """One row for each item: its `item_id`, and the rest in a struct, `item`. Of several, the last file's counts."""
    known = known_types((shape_of(file.layout.types) for file in files), Inputs.of(files[0].settings))
    frames = [
        _entries(frame(session, group, types, strict=True), group[0], f"{section}.catalog")
        for types, group in by_types(files, known)
    ]
    items = functools.reduce(DataFrame.union, frames).groupBy("item_id").agg(F.max("entry")["item"].alias("item"))
    return F.broadcast(items) if sum(file.size for file in files) < BROADCAST_BYTES else items


def items_table(session: SparkSession, section: str, files: Sequence[LogFile]) -> pa.Table:
    try:
        items = items_frame(session, section, files)
    except MappingError as error:
        raise JobError(f"{section}: {error}") from None
    sound = items.where(F.col("item_id").isNotNull() & F.col("item")[FAULT].isNull())
    return sound.select("item_id", "item.*").drop(FAULT).toArrow()


def _entries(raw: DataFrame, file: LogFile, section: str) -> DataFrame:
    origin, given = (
        Origin(section, file.layout.header),
        sql.expressions(file.settings.columns, ITEM_COLUMNS, raw.columns),
    )
    if "item_id" not in given or len(given) < 2:
        raise MappingError(
            f"its catalog needs item_id and one of {', '.join(ITEM_COLUMNS[1:])} (it has {', '.join(origin.header)}).\n"
            f"Map them in longhist.toml, under [{section}.columns]."
        )
    rows, converted = sql.convert(sql.apply(raw, given, origin), given, origin)
    faults = [
        (f"{reason}, in the catalog", test, sql.shown_inputs([given[name]], raw.columns))
        for name, value in converted.items()
        for reason, test in value.faults.items()
    ]
    details = [sql.typed(name).alias(name) for name in converted if name != "item_id"]
    entry = F.struct(DELIVERY, F.struct(*details, sql.first_fault(faults)).alias("item"))
    return rows.select(sql.typed("item_id").alias("item_id"), entry.alias("entry"))

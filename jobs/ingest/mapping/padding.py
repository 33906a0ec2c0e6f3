"""Bounds the bytes of the batches that Spark hands to Python, whatever the rows hold.

Spark's own limit on bytes measures the batch after each row, which is ten times slower. So batches have a limit on
rows, and a wide row is followed by empty ones, so that it counts as several.
"""

import functools
import operator

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from longhist.jobs.ingest.mapping.landing import ORDER

ROW_BYTES = 8 << 10  # times maxRecordsPerBatch, this is what a batch may hold
LIST_ITEM_BYTES = 4


def padded(events: DataFrame) -> DataFrame:
    """Each row, and then a row of nulls for each `ROW_BYTES` that it has. They share its place in the sort."""
    sizes = []
    for name, kind in events.dtypes:
        if kind in ("string", "array<string>"):
            sizes.append(F.octet_length(name if kind == "string" else F.concat_ws("", name)))
        if kind.startswith("array"):
            sizes.append(F.array_size(name) * LIST_ITEM_BYTES)
    size = functools.reduce(operator.add, (F.coalesce(each, F.lit(0)) for each in sizes))
    rows = events.select("*", F.posexplode(F.array_repeat(F.lit(0), 1 + (size / ROW_BYTES).cast("int"))))
    nulled = {name: F.when(F.col("pos") == 0, F.col(name)) for name in events.columns if name not in ("slot", ORDER)}
    return rows.withColumns(nulled).select(events.columns)

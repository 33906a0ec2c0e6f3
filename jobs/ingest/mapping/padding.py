"""Bounds the bytes of the batches that Spark hands to Python, whatever the rows hold.

Spark's own limit on bytes measures the batch after each row, which is ten times slower. So batches have a limit on
rows, and a wide row is followed by empty ones, so that it counts as several.
"""

import functools
import operator

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

ROW_BYTES = 8 << 10  # times maxRecordsPerBatch, this is what a batch may hold
LIST_ITEM_BYTES = 4


def padded(events: DataFrame) -> DataFrame:
    """With a row of nulls after a row for each `ROW_BYTES` that it has."""
    sizes = []
    for name, kind in events.dtypes:
        if kind in ("string", "array<string>"):
            sizes.append(F.octet_length(name if kind == "string" else F.concat_ws("", name)))
        if kind.startswith("array"):
            sizes.append(F.array_size(name) * LIST_ITEM_BYTES)
    size = functools.reduce(operator.add, (F.coalesce(each, F.lit(0)) for each in sizes))
    rows = events.select("*", F.posexplode(F.array_repeat(F.lit(0), 1 + (size / ROW_BYTES).cast("int"))))
    return rows.select(*(F.when(F.col("pos") == 0, F.col(name)).alias(name) for name in events.columns))

"""The user's own baseline: a table with a row of their ranker's features for each impression."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.datasets.files import open_table
from longhist.jobs.errors import JobError, UsageError
from longhist.model.inputs.history import TIME, Ints

# Ids say nothing about another day's impressions, and the rest would give the answer away.
NOT_FEATURES = {"user", "puid", "uniq_id", "timestamp", "event_id", "request_id", "clicked", "clicked_at", "prediction"}


def join_features(uri: str, keys: pa.Table) -> tuple[Ints, pd.DataFrame]:
    """The rows of `keys` that the table has features for, and those features."""
    names = keys.column_names
    wanted = _comparable(keys, names).append_column("#row", pa.array(np.arange(len(keys))))
    try:
        table = open_table(uri, [name for name in names if name != "timestamp"])
        if missing := [name for name in names if name not in table.schema.names]:
            raise UsageError(
                f"{uri} has no column {', '.join(missing)}. Name the columns that identify an impression in "
                f"evaluate.join_on. It has: {', '.join(table.schema.names)}."
            )
        features = [name for name in table.schema.names if name not in NOT_FEATURES]
        if not features:
            raise UsageError(f"{uri} has no features: only {', '.join(table.schema.names)}.")
        rows, parts = [np.empty(0, np.int64)], [table.schema.empty_table().select(features)]
        for batch in table.to_batches(batch_size=1 << 20, batch_readahead=0, fragment_readahead=0):
            offered = _comparable(pa.table(batch), names).append_column("#source", pa.array(np.arange(len(batch))))
            pairs = offered.join(wanted, names, join_type="inner")
            rows.append(np.asarray(pairs["#row"], np.int64))
            parts.append(pa.table(batch).select(features).take(pairs["#source"]))
    except FileNotFoundError:
        raise UsageError(f"evaluate.features: {uri} does not exist.") from None
    except pa.ArrowException as error:
        raise JobError(f"{uri} cannot be read as a Parquet or CSV feature table: {error}") from None

    matched, first, copies = np.unique(np.concatenate(rows), return_index=True, return_counts=True)
    if not len(matched):
        raise JobError(
            f"No row of {uri} matches a held-out impression on {', '.join(names)}. "
            "Users are written as in `longhist predict`, such as puid:42."
        )
    if (copies > 1).any():
        raise JobError(
            f"{uri} has several rows for each of {(copies > 1).sum():,} impressions. "
            f"Remove the repeats, or add to evaluate.join_on, which is now {', '.join(names)}."
        )
    found = pa.concat_tables(parts).take(first)
    return matched, pd.DataFrame({name: _feature(uri, name, found[name]) for name in features})


def _comparable(table: pa.Table, names: Sequence[str]) -> pa.Table:
    def comparable(name: str) -> pa.ChunkedArray:
        if name == "timestamp":
            return table[name].cast(TIME, safe=False)
        return pc.fill_null(table[name].cast(pa.string()), "")

    return pa.table({name: comparable(name) for name in names})


def _feature(uri: str, name: str, column: pa.ChunkedArray) -> pd.Series:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pc.fill_null(column.cast(pa.string()), "").to_pandas().astype("category")
    try:
        return column.cast(pa.float32(), safe=False).to_pandas()
    except pa.ArrowException:
        raise UsageError(f'{uri}: column "{name}" is {kind}, and a feature must be a number or text.') from None

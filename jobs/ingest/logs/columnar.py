"""Parquet, ORC and the data files of tables, in the types that Spark has."""

import itertools
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longhist.jobs.ingest.logs.batches import evenly_sized
from longhist.jobs.ingest.logs.inputs import Inputs, match_columns
from longhist.jobs.ingest.logs.log_file import Layout, LogFile, Split
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.logs.streams import READ_BYTES, StoredBytes, open_bytes

ROWS_PER_READ = 512  # few, since nothing in a footer tells how wide they are once decoded


def layout(file: LogFile, inputs: Inputs) -> Layout:
    if file.table:
        return layout_of(file.table.schema, inputs, can_split=file.format == "delta")
    with open_bytes(file) as stored:
        if file.format == "orc":
            from pyarrow import orc

            stripes = orc.ORCFile(stored)
            return layout_of(stripes.schema, inputs, has_rows=stripes.nrows > 0, can_split=True)
        source = _parquet(stored)
        # Hive and Spark write instants as INT96, which pyarrow takes for local times.
        times = (
            each for each in source.schema if each.physical_type == "INT96" or each.logical_type.type == "TIMESTAMP"
        )
        instants = iter([column.physical_type == "INT96" for column in times])
        return layout_of(source.schema_arrow, inputs, instants, has_rows=source.metadata.num_rows > 0, can_split=True)


def layout_of(
    schema: pa.Schema,
    inputs: Inputs,
    instants: Iterator[bool] | None = None,
    *,
    has_rows: bool = True,
    can_split: bool = False,
) -> Layout:
    """`instants` says, for each timestamp in the schema in turn, whether it is in UTC though it has no zone."""
    instants = itertools.chain(instants or (), itertools.repeat(False))
    found = {column.name: _for_spark(column.type, instants) for column in schema}
    names = match_columns(schema.names, inputs.fields)
    types = inputs.narrow({name: found[column] for name, column in names.items()})
    return Layout(
        header=schema.names,
        names={name: names[name] for name in types},
        types=types,
        has_rows=has_rows,
        can_split=can_split,
    )


def read(file: LogFile, types: Types, split: Split) -> Iterator[pa.Table]:
    names = file.layout.names
    columns = list(dict.fromkeys(names.values())) or list(file.layout.header[:1])
    if file.table:
        batches = file.table.read(file, columns, split)
    else:
        batches = (
            _stripes(file, columns, split) if file.format == "orc" else (b for _, b in row_groups(file, columns, split))
        )
    for batch in batches:
        cast = {
            name: pc.cast(batch[column], options=pc.CastOptions(types[name], allow_time_truncate=True))
            for name, column in names.items()
        }
        yield pa.table(cast or {"__none": pa.nulls(len(batch))})


def row_groups(file: LogFile, columns: Collection[str], split: Split) -> Iterator[tuple[int, pa.Table]]:
    """Batches of a Parquet file, each with the number of its first row."""
    with open_bytes(file) as stored:
        source = _parquet(stored)
        groups = split.of(source.num_row_groups)
        first = sum(source.metadata.row_group(group).num_rows for group in range(groups.start))
        present = [column for column in columns if column in source.schema_arrow.names]
        batches = source.iter_batches(ROWS_PER_READ, list(groups), present, use_threads=False) if groups else ()
        for rows in evenly_sized(batches):
            yield first, rows
            first += len(rows)


def _stripes(file: LogFile, columns: Collection[str], split: Split) -> Iterator[pa.Table]:
    from pyarrow import orc

    with open_bytes(file) as stored:
        source = orc.ORCFile(stored)
        yield from evenly_sized(source.read_stripe(number, list(columns)) for number in split.of(source.nstripes))


def _parquet(stored: StoredBytes) -> pq.ParquetFile:
    return pq.ParquetFile(
        stored,
        pre_buffer=False,
        buffer_size=READ_BYTES,  # or else each column of a row group is read whole
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )


def _for_spark(found: pa.DataType, instants: Iterator[bool]) -> pa.DataType:
    types = pa.types
    if types.is_dictionary(found):
        return _for_spark(found.value_type, instants)
    if types.is_map(found):
        return pa.map_(_for_spark(found.key_type, instants), _for_spark(found.item_type, instants))
    if types.is_list(found) or types.is_large_list(found) or types.is_fixed_size_list(found):
        return pa.list_(_for_spark(found.value_type, instants))
    if types.is_struct(found):
        return pa.struct({field.name: _for_spark(field.type, instants) for field in found})
    if types.is_timestamp(found):
        return pa.timestamp("us", "UTC" if next(instants) or found.tz else None)
    if types.is_integer(found):
        return pa.decimal128(20) if found == pa.uint64() else pa.int64()
    if types.is_float16(found):
        return pa.float32()
    if types.is_decimal(found) and found.precision <= 38:
        return pa.decimal128(found.precision, found.scale)
    binary = (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary)
    if any(test(found) for test in binary) or isinstance(found, pa.UuidType):
        return pa.binary()
    as_is = (types.is_null, types.is_boolean, types.is_floating, types.is_date32)
    return found if any(test(found) for test in as_is) else pa.string()

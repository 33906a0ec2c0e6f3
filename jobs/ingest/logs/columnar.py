"""Parquet, in the types that Spark has."""

from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longhist.jobs.config.sources import Files
from longhist.jobs.ingest.logs.discovery import LogFile
from longhist.jobs.ingest.logs.layout import Layout, match_columns
from longhist.jobs.storage import locate


def survey(file: LogFile, settings: Files, wanted: Collection[str]) -> Layout:
    source = _open(file)
    found = source.schema_arrow
    names = match_columns(found.names, wanted)
    # Hive and Spark write instants as INT96, which pyarrow takes for local times.
    instants = {column.path for column in source.schema if column.physical_type == "INT96"}
    types = {
        name: pa.timestamp("us", "UTC") if column in instants else _for_spark(found.field(column).type)
        for name, column in names.items()
    }
    return Layout(header=found.names, names=names, schema=pa.schema(types), has_rows=source.metadata.num_rows > 0)


def read(file: LogFile, settings: Files, layout: Layout) -> Iterator[pa.Table]:
    source = _open(file)
    for batch in source.iter_batches(1 << 15, columns=list(dict.fromkeys(layout.names.values()))):
        columns = {
            name: pc.cast(
                batch[column], options=pc.CastOptions(layout.schema.field(name).type, allow_time_truncate=True)
            )
            for name, column in layout.names.items()
        }
        yield pa.table(columns or batch)


def _open(file: LogFile) -> pq.ParquetFile:
    files, path = locate(file.uri)
    return pq.ParquetFile(files.open_input_file(path), pre_buffer=False, coerce_int96_timestamp_unit="us")


def _for_spark(found: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_dictionary(found):
        return _for_spark(found.value_type)
    if types.is_map(found):
        return pa.map_(_for_spark(found.key_type), _for_spark(found.item_type))
    if types.is_list(found) or types.is_large_list(found) or types.is_fixed_size_list(found):
        return pa.list_(_for_spark(found.value_type))
    if types.is_struct(found):
        return pa.struct({field.name: _for_spark(field.type) for field in found})
    if types.is_timestamp(found):
        return pa.timestamp("us", found.tz and "UTC")
    if types.is_integer(found):
        return pa.decimal128(20) if found == pa.uint64() else pa.int64()
    if types.is_float16(found):
        return pa.float32()
    if types.is_large_binary(found) or types.is_fixed_size_binary(found) or isinstance(found, pa.UuidType):
        return pa.binary()
    as_is = (types.is_boolean, types.is_floating, types.is_decimal128, types.is_date32, types.is_binary)
    return found if any(test(found) for test in as_is) else pa.string()

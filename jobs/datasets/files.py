"""Users' own tables, which may be larger than memory."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv, dataset

from longhist.jobs import storage


def open_table(uri: str, id_columns: Sequence[str]) -> dataset.Dataset:
    """A Parquet file or folder, or a CSV file."""
    files, path = storage.locate(uri)
    if not path.lower().removesuffix(".gz").endswith(".csv"):
        return dataset.dataset(path, filesystem=files, format="parquet")

    def as_csv(types: dict[str, pa.DataType]) -> dataset.Dataset:
        options = csv.ConvertOptions(column_types=types, strings_can_be_null=True)
        return dataset.dataset(path, filesystem=files, format=dataset.CsvFileFormat(convert_options=options))

    # Types are guessed from the first rows: ids must keep their zeros, and whole numbers may be followed by fractions.
    ids = dict.fromkeys(id_columns, pa.string())
    numbers = [field.name for field in as_csv(ids).schema if field.type in (pa.int64(), pa.null())]
    return as_csv(dict.fromkeys(numbers, pa.float64()) | ids)


def write_parquet(out: str, schema: pa.Schema, chunks: Iterable[pa.Table]) -> int:
    """The file appears whole or not at all. Returns the number of rows."""
    rows = 0
    with storage.replacing(out) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for chunk in filter(len, chunks):
            writer.write(chunk.select(schema.names).cast(schema))
            rows += len(chunk)
    return rows

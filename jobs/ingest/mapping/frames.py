"""Files to DataFrames. pyarrow parses on the executors: it accounts for every row, and needs no Hadoop jars."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from longhist.jobs.errors import TransientError
from longhist.jobs.ingest.logs import reader
from longhist.jobs.ingest.logs.log_file import REASON, TASK_BYTES, LogFile, Split
from longhist.jobs.ingest.logs.shapes import Types, filled
from longhist.jobs.ingest.spark import task_count
from longhist.jobs.packing import pack


def by_types(files: Iterable[LogFile], known: Types) -> list[tuple[Types, list[LogFile]]]:
    """Files that one DataFrame can hold. Usually that is all of a source's."""
    groups: dict[object, tuple[Types, list[LogFile]]] = {}
    for file in files:
        types = filled(file.layout.types, known)
        groups.setdefault(frozenset(types.items()), (types, []))[1].append(file)
    return list(groups.values())


def frame(session: SparkSession, files: Sequence[LogFile], types: Types, *, strict: bool = False) -> DataFrame:
    """With `strict`, a reject or a file that breaks off fails the job."""
    splits = [(file, split) for file in files for split in (file.splits if file.layout.can_split else [Split()])]
    sizes = [1 + file.size // split.count for file, split in splits]
    bins = pack(sizes, min(len(splits), task_count(session, sum(sizes), TASK_BYTES)))
    tasks = [[splits[index] for index in held] for held in bins]

    def read_tasks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for file, split in (each for batch in batches for task in batch["id"].to_pylist() for each in tasks[task]):
            for rows in reader.read(file, types, split):
                if strict and rows[REASON].null_count < len(rows):
                    raise TransientError(f"{file.name} changed after it was checked: {rows[REASON].drop_null()[0]}")
                yield from rows.combine_chunks().to_batches()

    schema = from_arrow_schema(reader.schema_for(types), prefer_timestamp_ntz=True)
    return session.range(0, len(tasks), 1, len(tasks)).mapInArrow(read_tasks, schema)

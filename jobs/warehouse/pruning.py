"""Dropping the rows of `vectors` that no longer count, while files that are mostly current stay as they are."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.warehouse import compaction
from longhist.jobs.warehouse.erasures import StoredErasures
from longhist.jobs.warehouse.parquet import DataFile, Folder, scan
from longhist.jobs.warehouse.vectors import (
    HEADER_SCHEMA,
    VECTOR_CHUNK_ROWS,
    VECTOR_SCHEMA,
    highest_rows,
    without_lapsed,
)

MIN_CURRENT_SHARE = 0.8  # of a file's rows, for it to stay
MAX_KEPT_OVERLAP = 4


@dataclass
class FileUsage:
    current: Counter[DataFile] = field(default_factory=Counter)  # the vectors in each file that still count
    must_go: set[DataFile] = field(default_factory=set)  # with a row of a user who is forgotten, or has no history


def file_usage(stored: StoredErasures, bucket: compaction.Bucket) -> FileUsage:
    """It reads no vector."""
    (files, ranges), usage = bucket, FileUsage()
    erasures = stored.load(ranges)
    for sides in scan(*(([file], HEADER_SCHEMA) for file in files), ranges=ranges):
        rows, file_of = pa.concat_tables(sides), np.repeat(np.arange(len(files)), list(map(len, sides)))
        erased = erasures.cover(rows, "cutoff")
        usage.must_go.update(files[index] for index in np.unique(file_of[erased]))
        rows, file_of = rows.filter(~erased), file_of[~erased]
        highest, origin = highest_rows(rows)
        emptied = rows.take(highest).filter(pc.field("state") == "empty")["user"]
        usage.must_go.update(files[index] for index in np.unique(file_of[np.asarray(pc.is_in(rows["user"], emptied))]))
        usage.current.update(dict(zip(files, np.bincount(file_of[origin], minlength=len(files)).tolist(), strict=True)))
    return usage


def worth_pruning(files: Sequence[DataFile], usages: Iterable[FileUsage]) -> list[DataFile]:
    current, chosen = Counter[DataFile](), set[DataFile]()
    for usage in usages:
        current.update(usage.current)
        chosen |= usage.must_go
    chosen.update(file for file in files if current[file] < MIN_CURRENT_SHARE * file.rows)
    chosen.update(*compaction.crowded_tiers([file for file in files if file not in chosen], MAX_KEPT_OVERLAP))
    small = [file for file in files if file.size < compaction.SMALL_FILE_BYTES]
    chosen.update(small if chosen or len(small) > 1 else ())
    return [file for file in files if file in chosen]


def prune(
    folder: Folder, chosen: Collection[DataFile], stored: StoredErasures, lapsed: datetime, bucket: compaction.Bucket
) -> list[DataFile]:
    """What is still needed of the `chosen` files, given that the bucket's other files stay."""
    files, ranges = bucket
    erasures = stored.load(ranges)
    going, staying = [file for file in files if file in chosen], [file for file in files if file not in chosen]
    chunks = scan((going, VECTOR_SCHEMA), (staying, HEADER_SCHEMA), ranges=ranges, chunk_rows=VECTOR_CHUNK_ROWS)
    needed = (_needed(*(erasures.apply(rows, "cutoff") for rows in chunk)) for chunk in chunks)
    return folder.write(without_lapsed(rows, lapsed) for rows in needed) if going else []


def _needed(going: pa.Table, staying: pa.Table) -> pa.Table:
    """Each user's highest row: with its vector if that is in `going`, and as a renewal if it is in `staying`."""
    rows = pa.concat_tables([going, staying], promote_options="default")
    highest, origin = highest_rows(rows)
    wanted = np.minimum(highest, origin) < len(going)
    headers, vectors = rows.select(HEADER_SCHEMA.names).take(highest[wanted]), rows["vector"].take(origin[wanted])
    states = pc.if_else(pc.is_valid(vectors), "encoded", pc.replace_substring(headers["state"], "encoded", "renewed"))
    return headers.set_column(HEADER_SCHEMA.names.index("state"), "state", states).append_column("vector", vectors)

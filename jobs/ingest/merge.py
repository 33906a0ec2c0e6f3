"""`merge`: new events to `timelines`. It reads and writes only what is new, and compacts what has piled up."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.config import Config
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse import Warehouse, compaction
from longhist.jobs.warehouse.events import COPY_SCHEMA, ledger_of
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA, Ledger
from longhist.jobs.warehouse.parquet import DataFile, Folder, scan, size_of
from longhist.jobs.warehouse.table import Snapshot
from longhist.jobs.warehouse.timelines import RowFilter, in_timeline_order
from longhist.model.inputs.history import earliest_copies

CHUNK_ROWS = 1 << 15


@dataclass(frozen=True)
class MergeReport:
    rows: int
    timelines_version: int


def merge(spark: Spark, config: Config, warehouse: Warehouse) -> MergeReport:
    while (rows := _append_unmerged(spark, config, warehouse)) is None:
        pass  # another merge has just committed some of the same batches, so less is left
    if not warehouse.upkeep_is_running():
        _compact(spark, config, warehouse)
    return MergeReport(rows, warehouse.timelines.table.snapshot().version)


def unmerged(events: Snapshot, ledger: Ledger, merged: Ledger) -> tuple[pa.Table, list[DataFile]]:
    """The ledger's rows that `timelines` lacks, and the files that came with them."""
    entries = ledger.rows.filter(pc.invert(pc.is_in(ledger.rows["batch"], merged.rows["batch"])))
    batches = set(entries["batch"].to_pylist())
    return entries, [file for file in events.of("event") if file.label in batches]


def merge_files(
    spark: Spark, config: Config, warehouse: Warehouse, files: Sequence[DataFile], keep: RowFilter
) -> list[DataFile]:
    """The rows of `files`, as one uncommitted file of `timelines` for each bucket."""
    merge_bucket = functools.partial(_merge_bucket, warehouse.timelines.table.folder("event", COPY_SCHEMA), keep)
    written = spark.map(merge_bucket, compaction.buckets(files, config.storage.buckets), size_of(files))
    return [file for files in written for file in files]


def _append_unmerged(spark: Spark, config: Config, warehouse: Warehouse) -> int | None:
    """The number of rows that it has committed, or None if another merge came first."""
    events, table = warehouse.events.table.snapshot(), warehouse.timelines.table
    ledger = ledger_of(events)
    entries, files = unmerged(events, ledger, ledger_of(table.snapshot()))
    if not len(entries):
        return 0

    def still_unmerged(timelines: Snapshot) -> bool:
        return len(unmerged(events, ledger, ledger_of(timelines))[0]) == len(entries)

    written = merge_files(spark, config, warehouse, files, RowFilter(ledger.withdrawn, warehouse.erasures.load()))
    # The ledger's rows go in the same commit: a correction shows with its new rows, and progress with its data.
    merged = table.folder("ledger", LEDGER_SCHEMA).write([entries])
    return sum(file.rows for file in written) if table.commit(written + merged, only_if=still_unmerged) else None


def _compact(spark: Spark, config: Config, warehouse: Warehouse) -> None:
    table = warehouse.timelines.table
    for tier in compaction.crowded_tiers(table.snapshot().of("event"), compaction.MAX_OVERLAP, config.storage.buckets):
        pinned = warehouse.timelines.pin()
        merged = merge_files(spark, config, warehouse, tier, RowFilter(pinned.withdrawn, pinned.erasures))
        table.replace(tier, merged)  # if it loses, another job has compacted them
    for with_ledger in (warehouse.events.table, table):
        compaction.join_crowded(with_ledger, "ledger", LEDGER_SCHEMA)


def _merge_bucket(folder: Folder, keep: RowFilter, bucket: compaction.Bucket) -> list[DataFile]:
    files, ranges = bucket
    chunks = scan((files, COPY_SCHEMA), ranges=ranges, chunk_rows=CHUNK_ROWS)
    # Copies from different deliveries stay apart, since either may be withdrawn later.
    return folder.write(in_timeline_order(earliest_copies(keep(copies), within="delivery")) for (copies,) in chunks)

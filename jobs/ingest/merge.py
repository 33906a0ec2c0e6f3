"""`merge`: new events to `timelines`. It reads and writes only what is new, and compacts what has piled up."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pyarrow.compute as pc

from longhist.jobs.config import Config
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse import Warehouse, compaction, slots
from longhist.jobs.warehouse.events import COPY_SCHEMA, ledger_of
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA, StoredLedger
from longhist.jobs.warehouse.parquet import Chunk, DataFile, FileWriter, Folder, read_each, scan, size_of
from longhist.jobs.warehouse.table import Snapshot
from longhist.jobs.warehouse.timelines import RowFilter, in_timeline_order
from longhist.model.inputs.history import from_micros, micros_of, to_micros
from longhist.model.inputs.resolution import earliest_copies

CHUNK_ROWS = 1 << 15
RECENT_MARGIN = timedelta(days=2)  # before the cutoff: a daily refresh looks a day further back, for early clicks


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


def unmerged(events: Snapshot, merged: StoredLedger) -> tuple[set[str], list[DataFile]]:
    """The batches that `timelines` lacks, and their files."""
    batches = ledger_of(events).batches - merged.batches
    return batches, [file for file in events.of("event") if file.label in batches]


def merge_files(
    spark: Spark,
    config: Config,
    warehouse: Warehouse,
    files: Sequence[DataFile],
    keep: RowFilter,
    recent_from: int | None = None,
) -> list[DataFile]:
    """The rows of `files`, as an uncommitted file of `timelines` for each bucket, and one from `recent_from` on."""
    folder = warehouse.timelines.table.folder("event", COPY_SCHEMA)
    merge_bucket = functools.partial(_merge_bucket, folder, keep, recent_from)
    written = spark.map(merge_bucket, compaction.buckets(files, config.storage.buckets), size_of(files))
    return [file for files in written for file in files]


def _append_unmerged(spark: Spark, config: Config, warehouse: Warehouse) -> int | None:
    """The number of rows that it has committed, or None if another merge came first."""
    events, table = warehouse.events.table.snapshot(), warehouse.timelines.table
    before = table.snapshot()
    batches, files = unmerged(events, ledger_of(before))
    if not batches:
        return 0

    def still_unmerged(timelines: Snapshot) -> bool:
        return batches.isdisjoint(ledger_of(timelines).batches)

    ledger = ledger_of(events)
    keep = RowFilter(ledger.withdrawn, warehouse.erasures.stored())
    written = merge_files(spark, config, warehouse, files, keep, _recent_from(config, files, before.of("event")))
    # The ledger's rows go in the same commit: a correction shows with its new rows, and progress with its data.
    merged = table.folder("ledger", LEDGER_SCHEMA).write([ledger.where("batch", batches).rows])
    return sum(file.rows for file in written) if table.commit(written + merged, only_if=still_unmerged) else None


def _recent_from(config: Config, new: Sequence[DataFile], stored: Sequence[DataFile]) -> int | None:
    """A daily refresh reads every file that reaches past its last cutoff. So a first load keeps its last days apart."""
    if size_of(new) < max(size_of(stored), compaction.MIN_BUCKET_BYTES):
        return None
    now = datetime.now(UTC)
    newest = min(now, max(from_micros(file.last_at) if file.last_at else now for file in new))
    return to_micros(newest - config.model.lag - RECENT_MARGIN)


def _compact(spark: Spark, config: Config, warehouse: Warehouse) -> None:
    table = warehouse.timelines.table
    for tier in compaction.crowded_tiers(table.snapshot().of("event"), compaction.MAX_OVERLAP, config.storage.buckets):
        pinned = warehouse.timelines.pin()
        merged = merge_files(spark, config, warehouse, tier, RowFilter(pinned.ledger.withdrawn, pinned.stored_erasures))
        table.replace(tier, merged)  # if it loses, another job has compacted them
    for with_ledger in (warehouse.events.table, table):
        compaction.join_crowded(with_ledger, "ledger", LEDGER_SCHEMA)


def _merge_bucket(
    folder: Folder, keep: RowFilter, recent_from: int | None, bucket: compaction.Bucket
) -> list[DataFile]:
    (files, ranges), standing = bucket, keep.within(bucket[1])

    def in_pieces(slot: slots.Ranges) -> Iterator[Chunk]:
        return ([rows] for rows in read_each(files, COPY_SCHEMA, slot))

    older, recent = FileWriter(folder), FileWriter(folder)
    for (copies,) in scan((files, COPY_SCHEMA), ranges=ranges, chunk_rows=CHUNK_ROWS, read_large=in_pieces):
        # Copies from different deliveries stay apart, since either may be withdrawn later.
        rows = in_timeline_order(earliest_copies(standing(copies), within="delivery"))
        if recent_from is not None:
            is_recent = micros_of(pc.coalesce(rows["clicked_at"], rows["timestamp"])) >= recent_from
            recent.add(rows.filter(is_recent))
            rows = rows.filter(~is_recent)
        older.add(rows)
    return [*older.close(), *recent.close()]

"""`merge`: new events to `timelines`. It reads and writes only what is new, however long the history."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.config import Config
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.erasures import Erasures
from longhist.jobs.warehouse.events import COPY_SCHEMA, ledger_of
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA, Ledger
from longhist.jobs.warehouse.parquet import ROW_GROUP_ROWS, DataFile, Folder, scan, within
from longhist.jobs.warehouse.table import Snapshot
from longhist.jobs.warehouse.timelines import in_timeline_order, standing
from longhist.model.inputs.history import earliest_copies


@dataclass(frozen=True)
class MergeReport:
    rows: int
    timelines_version: int


@dataclass(frozen=True)
class BucketMerger:
    """Sorted files in, one sorted file out. Upkeep compacts with it too."""

    folder: Folder
    withdrawn: pa.Array
    erasures: Erasures
    not_before: int | None = None

    def __call__(self, task: tuple[Sequence[DataFile], slots.Ranges]) -> list[DataFile]:
        files, bucket = task
        chunks = scan((files, COPY_SCHEMA), ranges=bucket, chunk_rows=ROW_GROUP_ROWS)
        return self.folder.write(self._tidy(copies) for (copies,) in chunks)

    def _tidy(self, copies: pa.Table) -> pa.Table:
        copies = standing(copies, self.withdrawn, self.erasures, self.not_before)
        # Copies from different deliveries stay apart, since either may be withdrawn later.
        return in_timeline_order(earliest_copies(copies, within="delivery"))


def merge(spark: Spark, config: Config, warehouse: Warehouse) -> MergeReport:
    events, timelines = warehouse.events.table.snapshot(), warehouse.timelines.pin()
    ledger = ledger_of(events)
    entries, files = unmerged(events, ledger, timelines.ledger)
    if not len(entries):
        return MergeReport(0, timelines.version)

    table = warehouse.timelines.table
    merger = BucketMerger(table.folder("event", COPY_SCHEMA), ledger.withdrawn, timelines.erasures)
    written = merge_buckets(spark, merger, files, config.storage.buckets)
    # The ledger's rows go in the same commit: a correction shows with its new rows, and progress with its data.
    table.commit(written + table.folder("ledger", LEDGER_SCHEMA).write([entries]), eventsVersion=events.version)
    return MergeReport(sum(file.rows for file in written), table.snapshot().version)


def unmerged(events: Snapshot, ledger: Ledger, merged: Ledger) -> tuple[pa.Table, list[DataFile]]:
    """The ledger's rows that `timelines` lacks, and the files that came with them."""
    entries = ledger.rows.filter(pc.invert(pc.is_in(ledger.rows["batch"], merged.rows["batch"])))
    batches = set(entries["batch"].to_pylist())
    return entries, [file for file in events.of("event") if file.label in batches]


def merge_buckets(spark: Spark, merger: BucketMerger, files: Sequence[DataFile], buckets: int) -> list[DataFile]:
    tasks = [(inside, bucket) for bucket in slots.split(buckets) if (inside := within(files, bucket))]
    return [file for written in spark.map(merger, tasks, sum(file.size for file in files)) for file in written]

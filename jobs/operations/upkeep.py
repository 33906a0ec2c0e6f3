"""`upkeep`: compact, drop what is erased, expired or superseded, and vacuum.

It only ever swaps files for their rewrite, and deletes nothing younger than `vacuum_after`, so jobs can run beside it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.ingest.merge import BucketMerger, merge_buckets
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.refresh.plan import remove_plans
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.erasures import ERASURE_SCHEMA, Erasures
from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA
from longhist.jobs.warehouse.parquet import DataFile, Folder, read_all, rewrite, scan, within
from longhist.jobs.warehouse.table import Table
from longhist.jobs.warehouse.timelines import standing
from longhist.jobs.warehouse.vectors import VECTOR_CHUNK_ROWS, VECTOR_SCHEMA, current, without_lapsed
from longhist.model.inputs.history import to_micros

Change = Callable[[pa.Table], pa.Table]

# A file is merged with the smaller ones once they are this share of its size, so a row is rewritten only a few times.
TIER = 0.25


@dataclass
class UpkeepReport:
    files_rewritten: int = 0
    files_written: int = 0
    rows_dropped: int = 0
    files_deleted: int = 0

    def swap(self, table: Table, old: Sequence[DataFile], new: Sequence[DataFile]) -> None:
        if old and table.replace(old, new):
            self.files_rewritten += len(old)
            self.files_written += len(new)
            self.rows_dropped += sum(file.rows for file in old) - sum(file.rows for file in new)


def upkeep(spark: Spark, config: Config, warehouse: Warehouse) -> UpkeepReport:
    report, now = UpkeepReport(), datetime.now(UTC)
    not_before = to_micros(now - config.storage.retention) if config.storage.retention else None
    _compact_timelines(spark, config, warehouse, not_before, report)
    _scrub_events(spark, warehouse, not_before, report)
    _prune_vectors(spark, config, warehouse, now, report)
    for table in (warehouse.events.table, warehouse.timelines.table):
        _join_files(table, "ledger", LEDGER_SCHEMA, report)
    _join_files(warehouse.erasures.table, "erasure", ERASURE_SCHEMA, report)

    remove_plans(warehouse, before=now - config.storage.vacuum_after)
    warehouse.vectors.unstage(warehouse.vectors.staged(before=now - config.storage.vacuum_after))
    for owner in (warehouse.events, warehouse.timelines, warehouse.vectors, warehouse.erasures):
        report.files_deleted += owner.table.vacuum(config.storage.vacuum_after)
    return report


def _compact_timelines(
    spark: Spark, config: Config, warehouse: Warehouse, not_before: int | None, report: UpkeepReport
) -> None:
    pinned, table = warehouse.timelines.pin(), warehouse.timelines.table
    chosen = set(_changed_by(spark, _keeper(pinned.ledger.withdrawn, pinned.erasures, not_before), pinned.files))
    for bucket in slots.split(config.storage.buckets):
        files = sorted(within(pinned.files, bucket), key=lambda file: file.size)
        while len(files) > 1 and sum(file.size for file in files[:-1]) < TIER * files[-1].size:
            files.pop()
        chosen.update(files if len(files) > 1 else ())
    merger = BucketMerger(table.folder("event", COPY_SCHEMA), pinned.ledger.withdrawn, pinned.erasures, not_before)
    report.swap(table, list(chosen), merge_buckets(spark, merger, list(chosen), config.storage.buckets))


def _scrub_events(spark: Spark, warehouse: Warehouse, not_before: int | None, report: UpkeepReport) -> None:
    """Withdrawn deliveries stay here: this table is the record of what arrived."""
    table, erasures = warehouse.events.table, warehouse.erasures.load()
    snapshot, keep = table.snapshot(), _keeper(pa.array([], pa.int64()), erasures, not_before)
    tasks: list[tuple[DataFile, Change]] = []
    if len(erasures.rows) or not_before is not None:
        tasks += [(file, keep) for file in _changed_by(spark, keep, snapshot.of("event"))]
    if len(erasures.rows):
        scrub = functools.partial(_scrub_rejects, erasures)
        tasks += [(file, scrub) for file in _changed_by(spark, scrub, snapshot.of("reject"), ["value"])]
    rewritten = spark.map(lambda task: rewrite(*task), tasks, sum(file.size for file, _ in tasks))
    report.swap(table, [file for file, _ in tasks], [file for files in rewritten for file in files])


def _scrub_rejects(erasures: Erasures, rejects: pa.Table) -> pa.Table:
    """A row too broken to name its user may be a forgotten user's, so it loses its value."""
    rejects = erasures.apply(rejects, time=None)
    values = pc.if_else(pc.is_valid(rejects["user"]), rejects["value"], None)
    return rejects.set_column(rejects.column_names.index("value"), "value", values)


def _prune_vectors(spark: Spark, config: Config, warehouse: Warehouse, now: datetime, report: UpkeepReport) -> None:
    vectors, erasures, retired_at = warehouse.vectors, warehouse.erasures.load(), warehouse.rollout.state().retired_at
    snapshot = vectors.table.snapshot()
    for version in sorted({file.partition for file in snapshot.files}):
        files = snapshot.of(version)
        # A retired version is kept for a while, for a cheap rollback, and for as long as one is writing to it.
        if (
            version in retired_at
            and max(retired_at[version], _last_write(warehouse, version)) < now - config.storage.vacuum_after
        ):
            report.swap(vectors.table, files, [])
            continue
        prune = functools.partial(_winners, vectors.folder(version), erasures, now - config.redis.expiry)
        tasks = [
            (inside, bucket) for bucket in slots.split(config.storage.buckets) if (inside := within(files, bucket))
        ]
        pruned = spark.map(prune, tasks, sum(file.size for file in files))
        report.swap(vectors.table, files, [file for written in pruned for file in written])


def _winners(
    folder: Folder, erasures: Erasures, lapsed: datetime, task: tuple[list[DataFile], slots.Ranges]
) -> list[DataFile]:
    def whole(rows: pa.Table) -> pa.Table:
        rows = without_lapsed(current(rows, erasures), lapsed)
        states = pc.replace_substring(rows["state"], "renewed", "encoded")
        return rows.set_column(rows.column_names.index("state"), "state", states)

    files, bucket = task
    return folder.write(
        whole(rows) for (rows,) in scan((files, VECTOR_SCHEMA), ranges=bucket, chunk_rows=VECTOR_CHUNK_ROWS)
    )


def _last_write(warehouse: Warehouse, version: str) -> datetime:
    """By an encode, whose files are labelled with their cutoff; upkeep's own do not count."""
    folder = warehouse.vectors.folder(version)
    written = (
        info.mtime for info in storage.listing(f"{folder.table}/{folder.partition}") if info.base_name[0].isdigit()
    )
    return max(written, default=datetime.min.replace(tzinfo=UTC))


def _join_files(table: Table, partition: str, schema: pa.Schema, report: UpkeepReport) -> None:
    if len(files := table.snapshot().of(partition)) > 1:
        rows = read_all(files, schema)
        report.swap(table, files, table.folder(partition, schema).write([rows.sort_by(schema.names[0])]))


def _keeper(withdrawn: pa.Array, erasures: Erasures, not_before: int | None) -> Change:
    return functools.partial(standing, withdrawn=withdrawn, erasures=erasures, not_before=not_before)


def _changed_by(
    spark: Spark, change: Change, files: Sequence[DataFile], more: Sequence[str] = ("timestamp",)
) -> list[DataFile]:
    """The files that `change` would alter, found from a few narrow columns."""

    def is_altered(file: DataFile) -> bool:
        with file.open() as source:
            batches = source.iter_batches(columns=["slot", "user", "delivery", *more])
            return any(not change(rows).equals(rows) for rows in map(pa.table, batches))

    verdicts = spark.map(is_altered, files, sum(file.size for file in files))
    return [file for file, altered in zip(files, verdicts, strict=True) if altered]

"""`upkeep`: compact, drop what is erased, expired or superseded, and vacuum.

It only ever swaps files for their rewrite, and deletes nothing that a job has pinned, so other jobs can run beside it.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import TransientError
from longhist.jobs.ingest.merge import merge_files
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.redis_connection import safe_now
from longhist.jobs.refresh.shards import remove_plans
from longhist.jobs.warehouse import Warehouse, compaction, pruning
from longhist.jobs.warehouse.erasures import ERASURE_SCHEMA, Erasures
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA
from longhist.jobs.warehouse.parquet import DataFile, rewrite, size_of
from longhist.jobs.warehouse.table import Table
from longhist.jobs.warehouse.timelines import RowFilter
from longhist.jobs.warehouse.vacuum import vacuum
from longhist.model.inputs.history import to_micros

log = logging.getLogger(__name__)

SWAP_ATTEMPTS = 5


@dataclass
class UpkeepReport:
    files_rewritten: int = 0
    files_written: int = 0
    rows_dropped: int = 0
    files_deleted: int = 0
    pinned_by: list[str] = field(default_factory=list)  # the jobs whose files were spared


@dataclass(frozen=True)
class Rewrite:
    """New files that are written, and the old ones that they are to replace."""

    old: Sequence[DataFile] = ()
    new: Sequence[DataFile] = ()
    alters_rows: bool = False
    relies_on: Sequence[DataFile] = ()  # files that must still be in the table


def upkeep(spark: Spark, config: Config, warehouse: Warehouse) -> UpkeepReport:
    report = UpkeepReport()
    # A running job may yet write rows of a user who was forgotten after it began. A training writes none.
    erased_until = min([datetime.now(UTC), *(pin.since for pin in warehouse.pins.held() if pin.job != "train")])
    horizon = warehouse.pins.horizon()
    with warehouse.pins.hold("upkeep"):
        _rewrite_tables(spark, config, warehouse, horizon, report)
    warehouse.purges.rewritten(erased_until)

    horizon = warehouse.pins.horizon()
    report.pinned_by = sorted({pin.job for pin in warehouse.pins.held()})
    remove_plans(warehouse, before=horizon)
    staged = {file.path for file in warehouse.vectors.staged()}
    for owner in (warehouse.events, warehouse.timelines, warehouse.vectors, warehouse.erasures):
        report.files_deleted += vacuum(owner.table, horizon, staged)
    warehouse.purges.vacuumed(horizon)
    warehouse.pins.remove_lapsed()
    return report


def _rewrite_tables(
    spark: Spark, config: Config, warehouse: Warehouse, horizon: datetime, report: UpkeepReport
) -> None:
    events, timelines, vectors = warehouse.events.table, warehouse.timelines.table, warehouse.vectors.table
    not_before = to_micros(datetime.now(UTC) - config.storage.retention) if config.storage.retention else None
    # A daily refresh does not look for events that have expired, so after this one it has to read everyone.
    expiring = not_before and any((file.first_at or 0) < not_before for file in timelines.snapshot().of("event"))
    with warehouse.refreshes.voided(warehouse.models.versions() if expiring else []):
        _swap(report, timelines, lambda: _compact_timelines(spark, config, warehouse, not_before))
    _swap(report, events, lambda: _scrub_events(spark, warehouse, not_before))
    if warehouse.vectors.staged():
        warehouse.commit_staged(safe_now(config, warehouse))
    for version in sorted({file.partition for file in vectors.snapshot().files}):
        if _is_abandoned(warehouse, version, horizon):
            with warehouse.refreshes.voided([version]):
                _swap(report, vectors, functools.partial(_drop_vectors, warehouse, version))
        else:
            _swap(report, vectors, functools.partial(_prune_vectors, spark, config, warehouse, version))
    for table, partition, schema in [
        (events, "ledger", LEDGER_SCHEMA),
        (timelines, "ledger", LEDGER_SCHEMA),
        (warehouse.erasures.table, "erasure", ERASURE_SCHEMA),
    ]:
        _swap(report, table, functools.partial(_join_files, table, partition, schema))


def _swap(report: UpkeepReport, table: Table, prepare: Callable[[], Rewrite]) -> None:
    """Commit a rewrite. If another job has replaced one of its files meanwhile, start it again."""
    for _ in range(SWAP_ATTEMPTS):
        change = prepare()
        if not change.old or table.replace(change.old, change.new, change.relies_on, alters_rows=change.alters_rows):
            report.files_rewritten += len(change.old)
            report.files_written += len(change.new)
            report.rows_dropped += sum(file.rows for file in change.old) - sum(file.rows for file in change.new)
            return
        log.info("Another job has replaced files of %s. Starting on it again.", table.uri)
    raise TransientError(f"Upkeep did not finish: other jobs kept replacing files of {table.uri}. Run it again.")


def _compact_timelines(spark: Spark, config: Config, warehouse: Warehouse, not_before: int | None) -> Rewrite:
    pinned = warehouse.timelines.pin()
    keep = RowFilter(pinned.ledger.withdrawn, pinned.stored_erasures, not_before)
    # A file without its span of time is read by every daily refresh, so those of release 0.1.0 are rewritten once.
    merged = {file for file in pinned.files if file.last_at is None}
    merged.update(*compaction.crowded_tiers(pinned.files, overlap=2, count=config.storage.buckets))
    filtered = _filter_files(spark, [file for file in pinned.files if file not in merged], keep.apply)
    return Rewrite(
        [*merged, *filtered.old], [*merge_files(spark, config, warehouse, list(merged), keep), *filtered.new]
    )


def _scrub_events(spark: Spark, warehouse: Warehouse, not_before: int | None) -> Rewrite:
    """Withdrawn deliveries stay here: this table is the record of what arrived."""
    snapshot, erasures = warehouse.events.table.snapshot(), warehouse.erasures.stored()
    keep = RowFilter(pa.array([], pa.int64()), erasures, not_before)

    def scrubbed(file: DataFile) -> list[DataFile]:
        scrub = functools.partial(_scrub_rejects, erasures.load(file.ranges))
        is_clean = all(scrub(rows).equals(rows) for rows in file.row_groups(["slot", "user", "value"]))
        return [file] if is_clean else rewrite(file, scrub)

    events = _filter_files(spark, snapshot.of("event") if erasures.files or not_before else [], keep.apply)
    rejects = _filter_files(spark, snapshot.of("reject") if erasures.files else [], scrubbed)
    return Rewrite([*events.old, *rejects.old], [*events.new, *rejects.new], alters_rows=True)


def _scrub_rejects(erasures: Erasures, rejects: pa.Table) -> pa.Table:
    """A row too broken to name its user may be a forgotten user's, so it loses its value."""
    rejects = erasures.apply(rejects, time=None)
    values = pc.if_else(pc.is_valid(rejects["user"]), rejects["value"], None)
    return rejects.set_column(rejects.column_names.index("value"), "value", values)


def _filter_files(spark: Spark, files: Sequence[DataFile], filtered: Callable[[DataFile], list[DataFile]]) -> Rewrite:
    """`filtered` gives a changed copy of a file, or the file itself."""
    copies = spark.map(filtered, files, size_of(files))
    changed = {file: copy for file, copy in zip(files, copies, strict=True) if copy != [file]}
    return Rewrite(list(changed), [file for copy in changed.values() for file in copy])


def _prune_vectors(spark: Spark, config: Config, warehouse: Warehouse, version: str) -> Rewrite:
    files, erasures = warehouse.vectors.table.snapshot().of(version), warehouse.erasures.stored()
    buckets, size = compaction.buckets(files, config.storage.buckets), size_of(files)
    chosen = pruning.worth_pruning(files, spark.map(functools.partial(pruning.file_usage, erasures), buckets, size))
    lapsed = datetime.now(UTC) - config.redis.expiry
    prune = functools.partial(pruning.prune, warehouse.vectors.folder(version), set(chosen), erasures, lapsed)
    pruned = spark.map(prune, buckets if chosen else [], size)
    return Rewrite(chosen, [file for written in pruned for file in written], relies_on=files)


def _is_abandoned(warehouse: Warehouse, version: str, horizon: datetime) -> bool:
    """A retired version is kept for a while, for a cheap rollback, and for as long as shards write to it."""
    retired_at, folder = warehouse.rollout.state().retired_at.get(version), warehouse.vectors.folder(version)
    if retired_at is None or retired_at >= horizon:
        return False
    # A shard's files are labelled with their cutoff. Upkeep's own are not.
    files = storage.listing(f"{folder.table}/{folder.name}")
    return all(info.mtime < horizon for info in files if info.is_file and info.base_name[0].isdigit())


def _drop_vectors(warehouse: Warehouse, version: str) -> Rewrite:
    return Rewrite(warehouse.vectors.table.snapshot().of(version))


def _join_files(table: Table, partition: str, schema: pa.Schema) -> Rewrite:
    files = table.snapshot().of(partition)
    return Rewrite(files, compaction.join(table, files, schema)) if len(files) > 1 else Rewrite()

"""`backfill`: read some days' files again, let each replace what it delivered before, and refresh whom that changes."""

import fnmatch
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.ingest import Batch, deliver, is_as_read, look_at
from longhist.jobs.ingest.logs.discovery import LogFile
from longhist.jobs.ingest.logs.survey import mapping_of
from longhist.jobs.ingest.merge import merge, unmerged
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.refresh.cutoffs import check_cutoff
from longhist.jobs.refresh.refresh import refresh_vectors
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.events import COPY_SCHEMA, ledger_of
from longhist.jobs.warehouse.ledger import Delivery, Ledger
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.timelines import standing
from longhist.model.inputs.history import resolve, to_micros

DAY = timedelta(days=1)


@dataclass(frozen=True)
class Scope:
    first: date
    last: date
    retract: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.first > self.last:
            raise UsageError(f"--from {self.first} is after --to {self.last}.")

    def covers(self, delivery: Delivery, margin: timedelta = timedelta(0)) -> bool:
        return delivery.holds_days(self.first, self.last, margin)

    def retracts(self, file: str) -> bool:
        return any(_matches(file, pattern) for pattern in self.retract)


@dataclass(frozen=True)
class Correction:
    batch: Batch
    withdrawn: list[Delivery]
    kept: list[str]  # paths that now hold other days' events, and so keep their earlier delivery


@dataclass(frozen=True, kw_only=True)
class BackfillReport:
    files: int
    rows: int
    accepted: int
    duplicates: int
    filtered: int
    rejected: int
    replaced: list[str]
    retracted: list[str]
    reused_paths: list[str]
    events_added: int | None = None  # these three in a dry run
    events_dropped: int | None = None
    users_affected: int | None = None
    encoded: int = 0
    unchanged: int = 0
    tokens: int = 0
    written: int = 0
    failures: list[str] = field(default_factory=list)


def backfill(
    config: Config,
    warehouse: Warehouse,
    scope: Scope,
    *,
    refresh: bool = True,
    cutoff: datetime | None = None,
    device: str | None = None,
) -> BackfillReport:
    served = warehouse.rollout.state().served
    check_cutoff(config, warehouse, cutoff, served)
    with Spark(config) as spark:
        ledger = warehouse.events.ledger()
        correction = _read_again(spark, config, warehouse, ledger, scope)
        correction.batch.commit(warehouse, ledger, correction.withdrawn)
        merge(spark, config, warehouse)
    report = _report(correction)
    if not refresh or not served:
        return report
    done = refresh_vectors(config, warehouse, full=False, cutoff=cutoff, device=device)
    counts = {name: getattr(done, name) for name in ("encoded", "unchanged", "tokens", "written")}
    return replace(report, **counts, failures=report.failures + done.failures)


def rehearse(config: Config, warehouse: Warehouse, scope: Scope) -> BackfillReport:
    """Compare every timeline with what it would become. An event that changes counts as dropped and added."""
    events, pinned = warehouse.events.table.snapshot(), warehouse.timelines.pin()
    ledger = ledger_of(events)
    with Spark(config) as spark:
        correction = _read_again(spark, config, warehouse, ledger, scope)
    withdrawn = pa.concat_arrays([ledger.withdrawn, pa.array([old.id for old in correction.withdrawn], pa.int64())])
    old_files = pinned.files + unmerged(events, ledger, pinned.ledger)[1]
    new_files = [file for file in correction.batch.files if file.partition == "event"]
    added = dropped = users = 0
    for old, new in (
        scan((old_files, COPY_SCHEMA), (new_files, COPY_SCHEMA)) if new_files or correction.withdrawn else ()
    ):
        sides = []
        for sign, copies, without in ((-1, old, ledger.withdrawn), (1, pa.concat_tables([old, new]), withdrawn)):
            found = resolve(standing(copies, without, pinned.erasures), config.ads_surfaces).events
            sides.append(
                found.select(["user", "content", "clicked_at"]).append_column("sign", [np.full(len(found), sign)])
            )
        net = pa.concat_tables(sides).group_by(["user", "content", "clicked_at"]).aggregate([("sign", "sum")])
        signs = np.asarray(net["sign_sum"])
        added, dropped = added + int((signs > 0).sum()), dropped + int((signs < 0).sum())
        users += len(net["user"].filter(signs != 0).unique())
    for file in correction.batch.files:
        storage.delete(file.uri)
    return replace(_report(correction), events_added=added, events_dropped=dropped, users_affected=users)


def _read_again(spark: Spark, config: Config, warehouse: Warehouse, ledger: Ledger, scope: Scope) -> Correction:
    for pattern in scope.retract:
        if not any(_matches(delivery.file, pattern) for delivery in ledger):
            raise UsageError(f'--retract "{pattern}" matches no file that has been read. `longhist status` names some.')
    mappings = {name: mapping_of(source) for name, source in config.sources.items()}

    def landed(source: str, file: str) -> list[Delivery]:
        return [old for old in ledger.of_file(source, file) if old.state == "landed"]

    def may_hold_days(source: str, file: LogFile) -> bool:
        # A new mapping may shift times across midnight, or let in rows that the old one filtered out.
        remapped = [old for old in landed(source, file.name) if old.mapping != mappings[source]]
        return not scope.retracts(file.name) and (
            not is_as_read(ledger, source, file)
            or any(map(scope.covers, landed(source, file.name)))
            or any(scope.covers(old, margin=DAY) or old.filtered for old in remapped)
        )

    def holds_days(new: Delivery) -> bool:
        return any(map(scope.covers, [new, *landed(new.source, new.file)]))

    arrivals, unchanged = [], []
    for found in look_at(spark, config, ledger, may_hold_days):
        logs = []
        for each in found.logs:
            same = [old for old in ledger.of_file(found.source, each.file.name) if old.content == each.content]
            if sound := [old for old in same if (old.id, old.state, old.rejected) == (each.delivery, "landed", 0)]:
                unchanged += sound
            elif not any(old.state == "retracted" for old in same):
                logs.append(each)
        arrivals.append(replace(found, logs=logs))
    batch = deliver(spark, config, warehouse, ledger, arrivals, holds_days)

    now = to_micros(datetime.now(UTC))
    pairs = [
        (old, new)
        for new in [*unchanged, *batch.deliveries]
        for old in landed(new.source, new.file)
        if new.state == "landed" and old.id != new.id and (scope.covers(old) or scope.covers(new))
    ]
    withdrawn = [replace(old, state="replaced", backfilled_at=now) for old, new in pairs if _corrects(new, old)]
    withdrawn += [
        replace(old, state="retracted", backfilled_at=now)
        for old in ledger
        if old.state in ("landed", "refused") and scope.retracts(old.file)
    ]
    kept = sorted({old.file for old, new in pairs if scope.covers(old) and not _corrects(new, old)})
    return Correction(
        replace(batch, deliveries=[replace(new, backfilled_at=now) for new in batch.deliveries]), withdrawn, kept
    )


def _corrects(new: Delivery, old: Delivery) -> bool:
    """Whether a path's new content is about the same time as its old. If not, the path was reused, and both stay."""
    if new.content == old.content or old.last_event_at is None:
        return True
    if new.first_event_at is None:
        return new.rows > 0  # all filtered out; but a file with no rows at all has only been rotated
    if new.first_event_at > old.last_event_at:
        return False
    new_hours = dict(new.hours)
    shared = sum(min(rows, new_hours.get(hour, 0)) for hour, rows in old.hours)
    has_grown = 2 * shared > sum(rows for _, rows in old.hours)
    return has_grown or old.hour_at(0.05) <= new.hour_at(0.5) <= old.hour_at(0.95)


def _matches(file: str, pattern: str) -> bool:
    """By the whole of the name that the ledger has, or by its last parts."""
    return file == pattern or any(fnmatch.fnmatchcase(file, start + pattern) for start in ("", "*/"))


def _report(correction: Correction) -> BackfillReport:
    return BackfillReport(
        **asdict(correction.batch.report()),
        replaced=sorted({old.file for old in correction.withdrawn if old.state == "replaced"}),
        retracted=sorted({old.file for old in correction.withdrawn if old.state == "retracted"}),
        reused_paths=correction.kept,
    )

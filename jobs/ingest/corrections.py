"""What a backfill changes: which files are read again, and which earlier deliveries that withdraws."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.deliveries import delivery_id, identify
from longhist.jobs.ingest.logs.log_file import LogFile
from longhist.jobs.ingest.sources import is_as_read, list_sources, mapping_of
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.ingest.staging import Staged, some_names, stage
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.jobs.warehouse.ledger import Delivery, Ledger
from longhist.jobs.warehouse.parquet import DataFile, read_each
from longhist.model.inputs.history import HOUR, from_micros, micros_of, to_micros

DAY = timedelta(days=1)


@dataclass(frozen=True)
class Scope:
    first: date
    last: date
    retract: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.first > self.last:
            raise UsageError(f"--from {self.first} is after --to {self.last}.")

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first} to {self.last}"

    @property
    def hours(self) -> range:
        """Since 1970."""
        start, end = (to_micros(datetime.combine(day, time.min, UTC)) // HOUR for day in (self.first, self.last))
        return range(start, end + 24)

    def covers(self, delivery: Delivery, margin: timedelta = timedelta(0)) -> bool:
        return delivery.holds_days(self.first, self.last, margin)

    def retracts(self, file: str) -> bool:
        return any(_matches(file, pattern) for pattern in self.retract)


@dataclass(frozen=True)
class Correction:
    staged: Staged
    withdrawn: list[Delivery]
    other_entries: list[Delivery]  # of renamed files, and of what a retraction leaves of other days
    restored: list[str]  # files that had been retracted
    reused_paths: list[str]  # they now hold other days' events, and so keep their earlier delivery
    missing_files: list[str]  # they delivered events of these days, and are no longer there

    def discard(self) -> None:
        for file in self.staged.written:
            storage.delete(file.uri)


def correct(spark: Spark, config: Config, warehouse: Warehouse, ledger: Ledger, scope: Scope) -> Correction:
    """It commits nothing."""
    sources, now = list_sources(spark, config, ledger), to_micros(datetime.now(UTC))
    ledger, tables = sources.ledger, {file.source for file in sources.files if file.is_of_table}
    retracted = _to_retract(ledger, scope)

    files, unchanged = [], list[Delivery]()
    for file in identify(
        spark, config, ledger, [each for each in sources.files if _may_hold_days(ledger, each, scope)]
    ):
        if (standing := _still_right(ledger, file, scope)) is None:
            files.append(file)
        else:
            unchanged += standing

    def is_wanted(new: Delivery) -> bool:
        # The rows that survive in a table may have moved to any of its new files.
        earlier = _in_state(ledger, new.source, new.file, "landed", "retracted")
        return new.source in tables or any(map(scope.covers, [new, *earlier]))

    staged = stage(spark, config, warehouse, ledger, files, is_wanted)
    landed = [new for new in staged.deliveries if new.state == "landed"]
    replaced, reused = [], set()
    for new in [*unchanged, *landed]:
        for old in (old for old in _in_state(ledger, new.source, new.file, "landed") if old.id != new.id):
            if new.source in tables:
                if (scope.covers(old) or scope.covers(new) or not old.hours) and not staged.has_refusal(new.source):
                    replaced.append(old)
            elif (scope.covers(old) or scope.covers(new)) and _corrects(new, old):
                replaced.append(old)
            elif scope.covers(old):
                reused.add(old.file)

    remainders, copies = _other_days(spark, warehouse, ledger, retracted, scope, staged.label)
    listed = {(file.source, file.name) for file in sources.files}
    missing = {old.file for old in ledger.landed if scope.covers(old) and (old.source, old.file) not in listed}
    deliveries = [replace(new, backfilled_at=now) for new in staged.deliveries]
    correction = Correction(
        replace(staged, written=staged.written + copies, deliveries=deliveries),
        withdrawn=[
            *(replace(old, state="replaced", backfilled_at=now) for old in replaced),
            *(replace(old, state="retracted", backfilled_at=now) for old in retracted),
        ],
        other_entries=[*sources.renamed, *(replace(rest, backfilled_at=now) for rest in remainders)],
        restored=sorted(new.file for new in landed if _is_withheld(ledger, new.source, new.file, new.content)),
        reused_paths=sorted(reused),
        missing_files=sorted(file for file in missing if not scope.retracts(file)),
    )
    has_logs = any(map(scope.covers, [*unchanged, *landed, *replaced])) or reused or staged.report().failures
    if not (has_logs or scope.retract):
        correction.discard()
        raise UsageError(
            _no_logs(ledger, scope, correction.missing_files, [f for f in files if f.delivery in staged.causes])
        )
    return correction


def _may_hold_days(ledger: Ledger, file: LogFile, scope: Scope) -> bool:
    if scope.retracts(file.name):
        return False
    earlier = _in_state(ledger, file.source, file.name, "landed", "retracted")
    landed = [old for old in earlier if old.state == "landed"]
    # A new mapping may shift times across midnight, or let in rows that the old one filtered out.
    remapped = [old for old in landed if old.mapping != mapping_of(file.settings)]
    return (
        not is_as_read(ledger, file)
        or (file.is_of_table and len(landed) > 1)
        or any(scope.covers(old) or (old.state == "retracted" and not old.hours) for old in earlier)
        or any(scope.covers(old, margin=DAY) or old.filtered for old in remapped)
    )


def _still_right(ledger: Ledger, file: LogFile, scope: Scope) -> list[Delivery] | None:
    """What stands of this content, if reading it again could change nothing in these days."""
    same = [old for old in _in_state(ledger, file.source, file.name, "landed") if old.content == file.content]
    withheld = _withheld_hours(ledger, file.source, file.name, file.content)
    if withheld and not any(hour in scope.hours for hour in withheld):  # other days were retracted, and stay so
        return None if any(old.mapping != mapping_of(file.settings) for old in same) else same
    # A rejected row may land this time, if its timestamp was in the future.
    return [old for old in same if old.id == file.delivery and not old.rejected] or None


def _withheld_hours(ledger: Ledger, source: str, file: str, content: str) -> set[int]:
    retracted, landed = (
        {hour for old in _in_state(ledger, source, file, state) if old.content == content for hour, _ in old.hours}
        for state in ("retracted", "landed")
    )
    return retracted - landed


def _is_withheld(ledger: Ledger, source: str, file: str, content: str) -> bool:
    states = {old.state for old in ledger.of_file(source, file) if old.content == content}
    return bool(_withheld_hours(ledger, source, file, content)) or ("retracted" in states and "landed" not in states)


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


def _to_retract(ledger: Ledger, scope: Scope) -> list[Delivery]:
    """A refused file has no days, so any days retract it."""

    def is_meant(old: Delivery) -> bool:
        return old.state != "replaced" and (scope.covers(old) or not (old.hours or old.state == "landed"))

    for pattern in scope.retract:
        if not (matching := [old for old in ledger if _matches(old.file, pattern)]):
            raise UsageError(f'--retract "{pattern}" matches no file that has been read. `longhist status` names some.')
        if not any(map(is_meant, matching)):
            raise UsageError(
                f'--retract "{pattern}" matches no file with events of {scope}. {_span(matching, "Those files")}'
            )
    return [old for old in ledger if old.state != "retracted" and scope.retracts(old.file) and is_meant(old)]


def _other_days(
    spark: Spark, warehouse: Warehouse, ledger: Ledger, retracted: Sequence[Delivery], scope: Scope, label: str
) -> tuple[list[Delivery], list[DataFile]]:
    """A delivery is withdrawn whole, so its rows of other days are copied into a new one. The file may be long gone."""
    remainders = {old.id: rest for old in retracted if (rest := _without_days(old, scope)).hours}
    if not remainders:
        return [], []
    old_ids, new_ids = pa.array(list(remainders)), pa.array([rest.id for rest in remainders.values()])
    batches = set(ledger.rows.filter(pc.is_in(ledger.rows["delivery"], old_ids))["batch"].to_pylist())
    files = [file for file in warehouse.events.table.snapshot().of("event") if file.label in batches]
    folder, hours = warehouse.events.table.folder("event", COPY_SCHEMA, label), scope.hours

    def moved(rows: pa.Table) -> pa.Table:
        hour = micros_of(rows["timestamp"]) // HOUR
        delivery = new_ids.take(pc.index_in(rows["delivery"], old_ids))
        rows = rows.set_column(rows.column_names.index("delivery"), "delivery", delivery)
        return rows.filter(pc.and_(pc.is_valid(delivery), (hour < hours.start) | (hour >= hours.stop)))

    def copy(file: DataFile) -> list[DataFile]:
        return folder.write(map(moved, read_each([file], COPY_SCHEMA)))

    copies = spark.map(copy, files, sum(file.size for file in files))
    return list(remainders.values()), [file for written in copies for file in written]


def _without_days(old: Delivery, scope: Scope) -> Delivery:
    in_scope = scope.hours
    if not (hours := [(hour, rows) for hour, rows in old.hours if hour not in in_scope]):
        return replace(old, hours=[])
    accepted = min(old.accepted, sum(rows for _, rows in hours))
    return replace(
        old,
        id=delivery_id([old.id, str(scope)]),
        accepted=accepted,
        filtered=old.filtered + old.accepted - accepted,
        first_event_at=max(old.first_event_at or 0, hours[0][0] * HOUR),
        last_event_at=min(old.last_event_at or 0, (hours[-1][0] + 1) * HOUR - 1),
        hours=hours,
    )


def _no_logs(ledger: Ledger, scope: Scope, missing: Sequence[str], refused: Sequence[LogFile]) -> str:
    lines = [f"No log file holds events of {scope}, so nothing was changed."]
    if missing:
        lines.append(f"{some_names(missing)} did, but cannot be read again. What was delivered still counts.")
    elif ledger.landed:
        lines.append(_span(ledger.landed, "The files read so far"))
    if refused:
        lines.append(f"{some_names([file.name for file in refused])} cannot be read. `longhist ingest` says why.")
    return " ".join(lines)


def _span(deliveries: Sequence[Delivery], subject: str) -> str:
    times = [time for old in deliveries for time in (old.first_event_at, old.last_event_at) if time]
    if not times:
        return f"{subject} have no events."
    return f"{subject} run from {from_micros(min(times)):%F} to {from_micros(max(times)):%F}, in UTC."


def _in_state(ledger: Ledger, source: str, file: str, *states: str) -> list[Delivery]:
    return [old for old in ledger.of_file(source, file) if old.state in states]


def _matches(file: str, pattern: str) -> bool:
    """By the whole of the name that the ledger has, or by its last parts."""
    return file == pattern or any(fnmatch.fnmatchcase(file, start + pattern) for start in ("", "*/"))

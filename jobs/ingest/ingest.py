"""`ingest`: new or changed log files to `events`."""

import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.logs.discovery import LogFile, find_files
from longhist.jobs.ingest.logs.landing import Landing, Tally
from longhist.jobs.ingest.logs.reader import Log
from longhist.jobs.ingest.logs.survey import Arrivals, survey
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.events import COPY_SCHEMA, REJECT_SCHEMA
from longhist.jobs.warehouse.ledger import Delivery, Ledger
from longhist.jobs.warehouse.parquet import DataFile, rewrite
from longhist.model.inputs.history import to_micros

log = logging.getLogger(__name__)

FILES_NAMED = 3  # of those refused for one cause


@dataclass(frozen=True)
class IngestReport:
    files: int = 0
    rows: int = 0
    accepted: int = 0
    duplicates: int = 0
    filtered: int = 0
    rejected: int = 0
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Batch:
    """Deliveries whose files are written, but not yet committed."""

    id: str
    files: list[DataFile]
    deliveries: list[Delivery]
    causes: dict[int, str]  # of refusals. They quote rows, so they stay out of the ledger, which no erasure reaches

    def commit(self, warehouse: Warehouse, ledger: Ledger, changes: Sequence[Delivery]) -> None:
        news = [new for new in self.deliveries if new.state == "landed" or new.id not in ledger.deliveries]
        warehouse.events.append(self.id, self.files, [*news, *changes])

    def report(self) -> IngestReport:
        counts = ("rows", "accepted", "duplicates", "filtered", "rejected")
        totals = {name: sum(getattr(delivery, name) for delivery in self.deliveries) for name in counts}
        by_cause: dict[str, list[str]] = {}
        for delivery in self.deliveries:
            if delivery.state == "refused":
                by_cause.setdefault(self.causes[delivery.id], []).append(delivery.file)
        failures = [f"{_some(files)}: {cause}" for cause, files in by_cause.items()]
        return IngestReport(len(self.deliveries), **totals, failures=failures)


def ingest(spark: Spark, config: Config, warehouse: Warehouse) -> IngestReport:
    ledger = warehouse.events.ledger()
    arrivals, changes = [], []
    for found in look_at(spark, config, ledger, lambda source, file: not is_as_read(ledger, source, file)):
        twins = [_same_content(ledger, found.source, each) for each in found.logs]
        changes += [touched(twin, each) for each, twin in zip(found.logs, twins, strict=True) if twin]
        arrivals.append(replace(found, logs=[each for each, twin in zip(found.logs, twins, strict=True) if not twin]))
    batch = deliver(spark, config, warehouse, ledger, arrivals)
    batch.commit(warehouse, ledger, changes + _outgrown(ledger, arrivals, batch))
    return batch.report()


def look_at(spark: Spark, config: Config, ledger: Ledger, wanted: Callable[[str, LogFile], bool]) -> list[Arrivals]:
    if not config.sources:
        raise UsageError(f"{config.file} has no sources. Add a table such as [sources.impressions], with a `path`.")
    found = {name: find_files(source, config) for name, source in config.sources.items()}
    for name in (name for name, files in found.items() if not files):
        if not any(found.values()) and not ledger.deliveries:
            raise UsageError(f"sources.{name}.path: no file matches {config.sources[name].path}.")
        log.warning("Source %s has no files at %s", name, config.sources[name].path)
    chosen = {name: [file for file in files if wanted(name, file)] for name, files in found.items()}
    return [survey(spark, config, ledger, name, files) for name, files in chosen.items() if files]


def is_as_read(ledger: Ledger, source: str, file: LogFile) -> bool:
    """A refused file is tried on every run, so that the run stays red until someone has dealt with it."""
    settled = (old for old in ledger.of_file(source, file.name) if old.state != "refused")
    return any((old.size, old.modified_at) == (file.size, file.modified_at) for old in settled)


def touched(delivery: Delivery, found: Log) -> Delivery:
    """The same delivery with the file's new time, which spares the next run from hashing it. The later entry stands."""
    return replace(delivery, modified_at=found.file.modified_at, read_at=delivery.read_at + 1)


def deliver(
    spark: Spark,
    config: Config,
    warehouse: Warehouse,
    ledger: Ledger,
    arrivals: Sequence[Arrivals],
    is_wanted: Callable[[Delivery], bool] = lambda _: True,
) -> Batch:
    batch = uuid.uuid4().hex[:16]
    names = {each.delivery: each.file.name for found in arrivals for each in found.logs}
    if not names:
        return Batch(batch, [], [], {})
    log.info("Reading %s", _some(list(names.values())))
    session = spark.session
    from longhist.jobs.ingest.logs import job

    table = warehouse.events.table
    folders = table.folder("event", COPY_SCHEMA, batch), table.folder("reject", REJECT_SCHEMA, batch)
    files, tallies = job.run(session, config, arrivals, Landing(*folders, warehouse.erasures.load(), names))
    read = [(found, each, tallies[each.delivery]) for found in arrivals for each in found.logs]
    causes = {each.delivery: cause for found, each, tally in read if (cause := _refusal(found.source, tally))}
    deliveries = list(
        filter(is_wanted, (_entry(found, each, tally, each.delivery in causes) for found, each, tally in read))
    )

    landed = {delivery.id for delivery in deliveries if delivery.state == "landed"}
    unrecorded = {delivery.id for delivery in deliveries} - ledger.deliveries.keys()
    unwanted = {
        "event": [delivery for delivery in names if tallies[delivery].valid and delivery not in landed],
        "reject": [delivery for delivery in names if tallies[delivery].rejected and delivery not in unrecorded],
    }
    kept = [file for file in files if not unwanted[file.partition]]
    tasks = [(file, unwanted[file.partition]) for file in files if unwanted[file.partition]]
    rewritten = spark.map(lambda task: _without(*task), tasks, sum(file.size for file, _ in tasks))
    return Batch(batch, kept + [file for files in rewritten for file in files], deliveries, causes)


def _entry(arrivals: Arrivals, found: Log, tally: Tally, is_refused: bool) -> Delivery:
    delivery = Delivery(
        id=found.delivery,
        source=arrivals.source,
        file=found.file.name,
        size=found.file.size,
        modified_at=found.file.modified_at,
        content=found.content,
        mapping=arrivals.mapping,
        shape=found.shape,
        read_at=to_micros(datetime.now(UTC)),
    )
    if is_refused:
        return replace(delivery, state="refused", rejected=tally.rows)
    return replace(
        delivery,
        accepted=tally.accepted,
        duplicates=tally.valid - tally.accepted,
        filtered=tally.rows - tally.valid - tally.rejected,
        rejected=tally.rejected,
        first_event_at=min(tally.times, default=None),
        last_event_at=max(tally.times, default=None),
        hours=sorted(tally.hours.items()),
    )


def _refusal(source: str, tally: Tally) -> str | None:
    if tally.cause:
        return tally.cause
    # So many bad rows more likely mean a wrong mapping than a dirty file.
    if not (0 < tally.rejected == tally.rows or (tally.rejected >= 10 and tally.rejected * 100 > tally.rows)):
        return None
    count, reason, example = max(tally.reasons)
    others = f", and {tally.rejected - count:,} have other faults" if count < tally.rejected else ""
    hint = ", or state its `timestamp_format`" if reason.startswith("no timestamp") else ""
    return (
        f'{count:,} of {tally.rows:,} rows have {reason} (such as "{example}"){others}. None of the file has landed.\n'
        f"Mend the file, or its mapping in longhist.toml under [sources.{source}.columns]{hint}."
    )


def _same_content(ledger: Ledger, source: str, found: Log) -> Delivery | None:
    earlier = ledger.of_file(source, found.file.name)
    return next((old for old in earlier if old.content == found.content and old.state in ("landed", "retracted")), None)


def _outgrown(ledger: Ledger, arrivals: Sequence[Arrivals], batch: Batch) -> list[Delivery]:
    """Deliveries of files that were still being written. The new one has all their rows, and the last one whole."""
    landed = {delivery.id for delivery in batch.deliveries if delivery.state == "landed"}
    return [
        replace(old, state="replaced")
        for found in arrivals
        for each in found.logs
        for old in ledger.of_file(found.source, each.file.name)
        if each.delivery in landed and old.state == "landed" and old.mapping == found.mapping
        if each.prefixes.get(old.size) == old.content
    ]


def _without(file: DataFile, deliveries: list[int]) -> list[DataFile]:
    copy = rewrite(file, lambda rows: rows.filter(pc.invert(pc.is_in(rows["delivery"], pa.array(deliveries)))))
    storage.delete(file.uri)
    return copy


def _some(files: Sequence[str]) -> str:
    more = f" and {len(files) - FILES_NAMED:,} more" if len(files) > FILES_NAMED else ""
    return ", ".join(files[:FILES_NAMED]) + more

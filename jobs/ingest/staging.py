"""Examined files to rows that are written but not yet committed. `ingest`, its dry run and `backfill` share this."""

import logging
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.ingest import refusals
from longhist.jobs.ingest.logs.inputs import Inputs
from longhist.jobs.ingest.logs.log_file import LogFile, text_bytes
from longhist.jobs.ingest.logs.shapes import Types, known_types, shape_of
from longhist.jobs.ingest.mapping.landing import Landing
from longhist.jobs.ingest.mapping.tally import Tally
from longhist.jobs.ingest.sources import GONE, mapping_of
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.events import COPY_SCHEMA, REJECT_SCHEMA
from longhist.jobs.warehouse.ledger import Delivery, Ledger
from longhist.jobs.warehouse.parquet import DataFile, Folder, rewrite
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
class Staged:
    label: str  # of `written`, and the ledger's `batch`
    written: list[DataFile]
    deliveries: list[Delivery]
    causes: dict[int, str]  # of refusals. They quote rows, so they stay out of the ledger, which no erasure reaches

    def commit(self, warehouse: Warehouse, ledger: Ledger, changes: Sequence[Delivery]) -> None:
        """With `changes` to earlier deliveries. A file that is refused again gets no second entry."""
        entries = [new for new in self.deliveries if new.state == "landed" or new.id not in ledger.deliveries]
        warehouse.events.append(self.label, self.written, [*entries, *changes])

    def has_refusal(self, source: str) -> bool:
        return any((new.source, new.state) == (source, "refused") for new in self.deliveries)

    def report(self) -> IngestReport:
        counts = ("rows", "accepted", "duplicates", "filtered", "rejected")
        totals = {name: sum(getattr(delivery, name) for delivery in self.deliveries) for name in counts}
        failures = refusal_messages(
            (new.file, self.causes[new.id]) for new in self.deliveries if new.state == "refused"
        )
        return IngestReport(sum(new.content != GONE for new in self.deliveries), **totals, failures=failures)


def stage(
    spark: Spark,
    config: Config,
    warehouse: Warehouse,
    ledger: Ledger,
    files: Sequence[LogFile],
    is_wanted: Callable[[Delivery], bool] = lambda _: True,
) -> Staged:
    label, table = uuid.uuid4().hex[:16], warehouse.events.table
    folders = table.folder("event", COPY_SCHEMA, label), table.folder("reject", REJECT_SCHEMA, label)
    written, tallies, causes = read_files(spark, config, warehouse, ledger, files, *folders)
    entries = (_entry(file, tallies[file.delivery], file.delivery in causes) for file in files)
    deliveries = list(filter(is_wanted, entries))
    landed = {delivery.id for delivery in deliveries if delivery.state == "landed"}
    unrecorded = {delivery.id for delivery in deliveries} - ledger.deliveries.keys()
    unwanted = {
        "event": [delivery for delivery, tally in tallies.items() if tally.valid and delivery not in landed],
        "reject": [delivery for delivery, tally in tallies.items() if tally.rejected and delivery not in unrecorded],
    }
    kept = [file for file in written if not unwanted[file.partition]]
    if tasks := [(file, unwanted[file.partition]) for file in written if unwanted[file.partition]]:
        rewritten = spark.map(lambda task: _without(*task), tasks, sum(file.size for file, _ in tasks))
        kept += [file for copies in rewritten for file in copies]
    return Staged(label, kept, deliveries, causes)


def read_files(
    spark: Spark,
    config: Config,
    warehouse: Warehouse,
    ledger: Ledger,
    files: Sequence[LogFile],
    events: Folder,
    rejects: Folder,
) -> tuple[list[DataFile], dict[int, Tally], dict[int, str]]:
    """What was written to the two folders; and by delivery, what became of its rows and why it is refused, if so."""
    known = _known_types(config, ledger, files)
    files = [
        replace(file, cause=file.cause or refusals.lacks_a_column(config, file, known[file.source])) for file in files
    ]
    written, tallies = list[DataFile](), {file.delivery: Tally(cause=file.cause) for file in files}
    if readable := [file for file in files if file.layout.has_rows and file.layout.header]:
        log.info("Reading %s", some_names([file.name for file in readable]))
        catalogs = {file.source: file.catalog for file in readable}.values()
        session = spark.session_for(sum(map(text_bytes, [readable, *catalogs])))
        from longhist.jobs.ingest.mapping import job

        names = {file.delivery: file.name for file in readable}
        landing = Landing(events, rejects, warehouse.erasures.stored(), names)
        written, counted = job.run(session, config, readable, known, landing)
        tallies |= counted
    return written, tallies, _causes(config, ledger, files, tallies, known)


def refusal_messages(refused: Iterable[tuple[str, str]]) -> list[str]:
    """From files and their causes, one message for each cause."""
    by_cause: dict[str, list[str]] = {}
    for file, cause in refused:
        by_cause.setdefault(cause, []).append(file)
    return [f"{some_names(files)}: {cause}" for cause, files in by_cause.items()]


def some_names(files: Sequence[str]) -> str:
    more = f" and {len(files) - FILES_NAMED:,} more" if len(files) > FILES_NAMED else ""
    return ", ".join(files[:FILES_NAMED]) + more


def _known_types(config: Config, ledger: Ledger, files: Sequence[LogFile]) -> dict[str, Types]:
    """For each source, of all that it has ever delivered. Where types disagree, the largest new file's stands."""
    shapes = [(file.source, shape_of(file.layout.types)) for file in sorted(files, key=lambda file: -file.size)]
    shapes += [(old.source, old.shape) for old in reversed(ledger.landed)]
    return {
        name: known_types((shape for owner, shape in shapes if owner == name), Inputs.of(source))
        for name, source in config.sources.items()
    }


def _causes(
    config: Config, ledger: Ledger, files: Sequence[LogFile], tallies: Mapping[int, Tally], known: Mapping[str, Types]
) -> dict[int, str]:
    causes = {}
    for name in {file.source for file in files}:
        own = [file for file in files if file.source == name]
        misnamed = refusals.misnamed_id(config, own, tallies, known)
        valid = sum(tallies[file.delivery].valid for file in own)
        valid += sum(old.accepted for old in ledger.landed if old.source == name)
        for file in own:
            tally = tallies[file.delivery]
            if (
                cause := tally.cause
                or refusals.too_many_rejects(file, tally, valid)
                or (misnamed if tally.valid else None)
            ):
                causes[file.delivery] = cause
    return causes


def _entry(file: LogFile, tally: Tally, is_refused: bool) -> Delivery:
    delivery = Delivery(
        id=file.delivery,
        source=file.source,
        file=file.name,
        size=file.size,
        modified_at=file.modified_at,
        content=file.content,
        mapping=mapping_of(file.settings),
        shape=shape_of(file.layout.types),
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


def _without(file: DataFile, deliveries: list[int]) -> list[DataFile]:
    copy = rewrite(file, lambda rows: rows.filter(pc.invert(pc.is_in(rows["delivery"], pa.array(deliveries)))))
    storage.delete(file.uri)
    return copy

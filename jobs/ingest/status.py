"""What `status` says of a source."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from longhist.jobs.config import Config
from longhist.jobs.ingest.logs.discovery import find_files
from longhist.jobs.ingest.logs.log_file import LogFile
from longhist.jobs.ingest.sources import GONE, compare, is_as_read, mapping_of
from longhist.jobs.warehouse.ledger import Ledger
from longhist.model.inputs.history import from_micros

FILES_NAMED = 20


@dataclass(frozen=True)
class SourceStatus:
    files: int
    newest_file: str | None
    newest_file_read_at: datetime | None
    newest_event_at: datetime | None
    rejected_rows: int
    unread_files: int
    refused_files: list[str]
    changed_files: list[str]  # since they were read, or read twice with no backfill to settle it
    changed_days: tuple[date, date] | None  # the first and last day of the backfill that settles those
    files_under_another_mapping: int


def source_status(config: Config, ledger: Ledger, name: str) -> SourceStatus:
    """Listing a table of Spark's catalog needs Spark, so that is shown as the last `ingest` found it."""
    source, mapping = config.sources[name], mapping_of(config.sources[name])
    if source.table:
        unread, (refused, changed), is_table = 0, _as_last_ingested(ledger, name), True
    else:
        listing = find_files(source, config)
        found, is_table = compare(listing, ledger, name, source), listing.table is not None
        ledger = found.ledger
        unread, refused, changed = _as_listed(ledger, found.files)
    landed = [delivery for delivery in ledger.landed if delivery.source == name]
    times = [
        time
        for file in changed
        for old in ledger.of_file(name, file)
        for time in (old.first_event_at, old.last_event_at)
        if time and old.state == "landed"
    ]
    arrived_at, newest = max(_arrivals(ledger, name, is_table), default=(0, None))
    last_event = max((delivery.last_event_at or 0 for delivery in landed), default=0)
    return SourceStatus(
        files=len({delivery.file for delivery in landed if delivery.content != GONE}),
        newest_file=newest,
        newest_file_read_at=from_micros(arrived_at) if arrived_at else None,
        newest_event_at=from_micros(last_event) if last_event else None,
        rejected_rows=sum(delivery.rejected for delivery in landed),
        unread_files=unread,
        refused_files=refused[:FILES_NAMED],
        changed_files=changed[:FILES_NAMED],
        changed_days=(from_micros(min(times)).date(), from_micros(max(times)).date()) if times else None,
        files_under_another_mapping=sum(old.mapping != mapping for old in landed if old.content != GONE),
    )


def _as_listed(ledger: Ledger, files: Sequence[LogFile]) -> tuple[int, list[str], list[str]]:
    unread, refused, changed = 0, [], []
    for file in files:
        earlier = ledger.of_file(file.source, file.name)
        standing = [old for old in earlier if old.state == "landed"]
        if file.supersedes:  # compacted
            continue
        if is_as_read(ledger, file):
            changed += [file.name] if len(standing) > 1 else []
        elif any((old.state, old.size) == ("refused", file.size) for old in earlier):
            refused.append(file.name)
        elif standing:
            changed.append(file.name)
        else:
            unread += 1
    return unread, refused, changed


def _as_last_ingested(ledger: Ledger, name: str) -> tuple[list[str], list[str]]:
    by_file = {old.file: ledger.of_file(name, old.file) for old in ledger if old.source == name}
    refused = [file for file, earlier in by_file.items() if earlier[-1].state == "refused"]
    return refused, [file for file, earlier in by_file.items() if sum(old.state == "landed" for old in earlier) > 1]


def _arrivals(ledger: Ledger, name: str, is_table: bool) -> Collection[tuple[int, str]]:
    """When each delivery showed that the source is alive.

    That is when `ingest` read it, if it was a new file or had the newest events so far. A correction, a backfill or a
    table's rewrite of old rows shows only that the source was alive at the time of its events.
    """
    arrivals, seen, newest_event = [], set(), 0
    for old in (old for old in ledger if old.source == name and old.rows and old.state != "refused"):
        last_event = old.last_event_at or 0
        is_news = last_event > newest_event or not (is_table or old.file in seen)
        if time := old.read_at if is_news and old.id in ledger.ingested else min(old.read_at, last_event):
            arrivals.append((time, old.file))
        seen.add(old.file)
        newest_event = max(newest_event, last_event)
    return arrivals

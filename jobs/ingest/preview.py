"""`ingest --dry-run`: what a sample of each source becomes. It is the real job, on the first rows of a few files."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.config import Config
from longhist.jobs.ingest.deliveries import identify
from longhist.jobs.ingest.ingest import require_files
from longhist.jobs.ingest.logs.log_file import LogFile
from longhist.jobs.ingest.sources import is_as_read, list_sources
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.ingest.staging import read_files, refusal_messages
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.events import COPY_SCHEMA, REJECT_SCHEMA
from longhist.jobs.warehouse.ledger import Ledger
from longhist.jobs.warehouse.parquet import Folder, read_all
from longhist.model.inputs.history import EVENT_SCHEMA
from longhist.model.inputs.resolution import WITHIN

SAMPLED_FILES = 3
SAMPLED_ROWS = 1_000
SHOWN_ROWS = 5
CELL_CHARS = 36


@dataclass(frozen=True)
class Rejects:
    reason: str
    rows: int
    file: str  # of the first, as is the value
    value: str | None


@dataclass(frozen=True)
class SourcePreview:
    files: list[str]
    rows: int
    accepted: int
    duplicates: int
    filtered: int
    rejected: int
    users: int
    clicks: int
    filled: dict[str, float]  # for each event column that any row has, the share of rows that do
    events: list[dict[str, Any]]
    rejects: list[Rejects]

    def __str__(self) -> str:
        fates = ", ".join(
            f"{getattr(self, fate):,} {fate}" for fate in ("accepted", "duplicates", "filtered", "rejected")
        )
        lines = [
            f"  {self.rows:,} rows of {', '.join(self.files)}",
            f"  {fates}; {self.users:,} users, {self.clicks:,} clicks",
        ]
        if self.events:
            cells = [
                [name, *(_cell(event.get(name)) for event in self.events), f"{share:.0%}"]
                for name, share in self.filled.items()
            ]
            padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
            table = ["  " + "  ".join(row) for row in zip(*padded, strict=True)]
            lines += ["", *(row.rstrip() for row in table[:-1]), f"{table[-1]}  of rows have it"]
        lines += [f'  Rejected: {each.rows:,} with {each.reason}, such as "{each.value}"' for each in self.rejects]
        return "\n".join(lines)


@dataclass(frozen=True)
class PreviewReport:
    sources: dict[str, SourcePreview]
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sections = [f"[sources.{name}]\n{source}" for name, source in self.sources.items()]
        return "\n\n".join([*sections, "This was a dry run: nothing was written."])


def preview(spark: Spark, config: Config, warehouse: Warehouse) -> PreviewReport:
    sources = require_files(config, list_sources(spark, config, warehouse.events.ledger()))
    chosen = [file for name in config.sources for file in _sample(sources.ledger, sources.files, name)]
    files = identify(spark, config, sources.ledger, chosen)
    with tempfile.TemporaryDirectory() as scratch:
        folders = Folder(scratch, "kind=event", COPY_SCHEMA), Folder(scratch, "kind=reject", REJECT_SCHEMA)
        written, tallies, causes = read_files(spark, config, warehouse, sources.ledger, files, *folders)
        events, rejects = (
            read_all((file for file in written if file.partition == kind), schema)
            for kind, schema in (("event", COPY_SCHEMA), ("reject", REJECT_SCHEMA))
        )

    def of_source(own: Sequence[LogFile]) -> SourcePreview:
        counted = [tallies[file.delivery] for file in own]
        rows, valid, accepted = (sum(getattr(each, name) for each in counted) for name in ("rows", "valid", "accepted"))
        rejected = sum(each.rows - each.valid if each.cause else each.rejected for each in counted)
        is_own = pc.field("delivery").isin([file.delivery for file in own])
        shown = _as_shown(events.filter(is_own))
        return SourcePreview(
            files=[file.name for file in own],
            rows=rows,
            accepted=accepted,
            duplicates=valid - accepted,
            filtered=rows - valid - rejected,
            rejected=rejected,
            users=len(shown["user"].unique()),
            clicks=sum(len(shown[name].drop_null()) for name in ("clicked_at", "impression_id")),
            filled={
                name: 1 - shown[name].null_count / len(shown)
                for name in shown.column_names
                if len(shown[name].drop_null())
            },
            events=[
                {name: value for name, value in row.items() if value is not None}
                for row in shown[:SHOWN_ROWS].to_pylist()
            ],
            rejects=_by_reason(rejects.filter(is_own).to_pylist()),
        )

    by_source = {file.source: [each for each in files if each.source == file.source] for file in files}
    failures = refusal_messages((file.name, causes[file.delivery]) for file in files if file.delivery in causes)
    return PreviewReport({name: of_source(own) for name, own in by_source.items()}, failures)


def _sample(ledger: Ledger, files: Sequence[LogFile], source: str) -> list[LogFile]:
    """Those that the next `ingest` would read come first, and of them the last by name."""
    own = [file for file in files if file.source == source and file.size]
    chosen = sorted(own, key=lambda file: (not is_as_read(ledger, file), file.name))[-SAMPLED_FILES:]
    return [replace(file, sample=SAMPLED_ROWS, content=file.content or "not hashed") for file in chosen]


def _as_shown(copies: pa.Table) -> pa.Table:
    named = pc.replace_substring_regex(copies["impression_id"], f"^{WITHIN}.*", "(the latest of its item)")
    events = copies.select(EVENT_SCHEMA.names).append_column("impression_id", named)
    return events.sort_by([("timestamp", "ascending"), ("user", "ascending")])


def _by_reason(rejects: Sequence[dict[str, Any]]) -> list[Rejects]:
    first = {row["reason"]: row for row in reversed(rejects)}
    counts = Counter(row["reason"] for row in rejects).most_common()
    return [Rejects(reason, rows, first[reason]["file"], first[reason]["value"]) for reason, rows in counts]


def _cell(value: object) -> str:
    text = "" if value is None else " ".join(str(value).removesuffix("+00:00").split())
    return text if len(text) <= CELL_CHARS else f"{text[: CELL_CHARS - 1]}…"

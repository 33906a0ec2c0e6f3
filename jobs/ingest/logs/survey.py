"""A first look at a source's files: their content, their columns, and so which delivery each is."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from longhist.jobs.config import Config
from longhist.jobs.config.sources import ITEM_COLUMNS, LOG_COLUMNS, Catalog, Source
from longhist.jobs.ingest.logs import reader
from longhist.jobs.ingest.logs.discovery import LogFile, find_files
from longhist.jobs.ingest.logs.layout import REASON, ROWS, VALUE, words
from longhist.jobs.ingest.logs.reader import Log
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse.ledger import Ledger

JSON_COST = 16  # its every line is parsed for its shape; other files are only hashed


@dataclass(frozen=True)
class Arrivals:
    """Files of one source that are about to be read."""

    source: str
    mapping: str
    logs: list[Log]
    catalog: list[Log]
    shape: dict[str, Any]  # of all that the source has ever delivered


def survey(spark: Spark, config: Config, ledger: Ledger, name: str, files: Sequence[LogFile]) -> Arrivals:
    source = config.sources[name]
    wanted = words([*source.columns.values(), source.where or ""]) | set(LOG_COLUMNS).difference(source.columns)
    tasks = [(file, source, wanted, [old.size for old in ledger.of_file(name, file.name)]) for file in files]
    work = sum(file.size * (JSON_COST if file.format == "jsonl" else 1) for file in files)
    logs = spark.map(lambda task: reader.survey(*task), tasks, work)
    catalog, cause = survey_catalog(spark, config, source.catalog) if source.catalog else ([], None)

    mapping = mapping_of(source)
    context = [mapping, sorted(config.surfaces), [log.content for log in catalog]]
    identified = []
    for log in logs:
        # Content that comes back after it was withdrawn is a new delivery, so that a withdrawal is for ever.
        earlier = [old for old in ledger.of_file(name, log.file.name) if old.content == log.content]
        withdrawals = sum(old.state in ("replaced", "retracted") for old in earlier)
        digest = _digest([name, log.file.name, log.content, context, withdrawals])
        identified.append(replace(log, delivery=int.from_bytes(digest[:8], signed=True), cause=log.cause or cause))
    shapes = [*(old.shape for old in ledger.landed if old.source == name), *(log.shape for log in logs)]
    shape = {column: kind for column, kind in reader.widest(shapes).items() if column in wanted}
    return Arrivals(name, mapping, identified, catalog, shape)


def survey_catalog(spark: Spark, config: Config, catalog: Catalog) -> tuple[list[Log], str | None]:
    """Its files, and why logs cannot be joined to them, if so."""
    wanted = words(catalog.columns.values()) | set(ITEM_COLUMNS).difference(catalog.columns)
    files = find_files(catalog, config)
    logs = spark.map(
        lambda file: _read_through(reader.survey(file, catalog, wanted)), files, sum(f.size for f in files)
    )
    for log in logs:
        if log.cause:
            return [], f"its catalog, {log.file.name}, cannot be used: {log.cause}"
    filled = [replace(log, delivery=number) for number, log in enumerate(logs) if log.layout.has_rows]
    return filled, None if filled else f"its catalog, {catalog.path}, is missing or empty."


def _read_through(log: Log) -> Log:
    """An item that is dropped would leave its events without text for good, so a catalog must read cleanly."""
    for rows in reader.read(log) if not log.cause else ():
        if rows[REASON].null_count < len(rows):
            fault = rows.select([REASON, VALUE, ROWS])[:1].to_pylist()[0]
            is_row = fault[ROWS] is None
            return replace(log, cause=f'a row has {fault[REASON]}: "{fault[VALUE]}".' if is_row else fault[REASON])
    return log


def mapping_of(source: Source) -> str:
    settings = source.model_dump(
        exclude_defaults=True, exclude={"path": True, "overdue_after": True, "catalog": {"path"}}
    )
    return _digest(settings).hex()[:16]


def _digest(parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()

"""Which delivery each file is: that follows from its name, its content, the mapping and the catalog."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from longhist.jobs.config import Config
from longhist.jobs.config.sources import CatalogFiles
from longhist.jobs.ingest.logs import reader
from longhist.jobs.ingest.logs.discovery import find_files
from longhist.jobs.ingest.logs.log_file import REASON, ROWS, VALUE, LogFile, Split
from longhist.jobs.ingest.logs.shapes import filled
from longhist.jobs.ingest.logs.survey import Survey
from longhist.jobs.ingest.sources import digest, mapping_of
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse.ledger import Ledger

# Part of each delivery's id. Raise it when a release reads the same file differently, so that a backfill does too.
READING_RULES = 2
# What a byte costs, where merging one costs 1: to parse every record for its fields, or only to hash it.
SURVEY_COST, HASH_COST = 16, 1 / 16


def identify(spark: Spark, config: Config, ledger: Ledger, files: Sequence[LogFile]) -> list[LogFile]:
    """`files`, examined, each with its catalog and the id of its delivery."""
    opened = [file for file in files if not file.is_of_table]
    surveys = _survey_in_splits(spark, opened)
    tasks = [
        (file, [old.size for old in ledger.of_file(file.source, file.name)], surveys.get(number))
        for number, file in enumerate(opened)
    ]
    work = sum(
        file.size * (SURVEY_COST if file.format in reader.SURVEYED and not surveyed else HASH_COST)
        for file, _, surveyed in tasks
        if not file.sample
    )
    examined = spark.map(lambda task: reader.examine(*task), tasks, int(work)) if tasks else []
    examined += [reader.examine(file) for file in files if file.is_of_table]  # that opens nothing

    identified = []
    for name, source in config.sources.items():
        if not (own := [file for file in examined if file.source == name]):
            continue
        catalog, cause = examine_catalog(spark, config, source.catalog) if source.catalog else ([], None)
        contents = [each.below_root if each.is_of_table else each.content for each in catalog]
        context = [mapping_of(source), sorted(config.surfaces), contents, READING_RULES]
        for file in own:
            # Content that comes back after it was withdrawn is a new delivery: a withdrawn one never counts again.
            earlier = [old for old in ledger.of_file(name, file.name) if old.content == file.content]
            withdrawals = sum(old.state in ("replaced", "retracted") for old in earlier)
            delivery = delivery_id([name, file.name, file.content, context, withdrawals])
            identified.append(replace(file, delivery=delivery, catalog=catalog, cause=file.cause or cause))
    return identified


def _survey_in_splits(spark: Spark, files: Sequence[LogFile]) -> dict[int, Survey]:
    """By position in `files`, for those that are too large for one task and can be split."""
    tasks = [
        (number, file, split)
        for number, file in enumerate(files)
        if file.format == "avro" or (file.format == "jsonl" and file.is_plain_utf8)
        for split in file.splits
        if split.count > 1
    ]
    work = SURVEY_COST * sum(file.size // split.count for _, file, split in tasks)
    parts = spark.map(lambda task: reader.survey(*task[1:]), tasks, work) if tasks else []
    surveys: dict[int, Survey] = defaultdict(Survey)
    for (number, _, _), part in zip(tasks, parts, strict=True):
        surveys[number].absorb(part)
    return surveys


def delivery_id(parts: object) -> int:
    return int.from_bytes(digest(parts)[:8], signed=True)


def examine_catalog(spark: Spark, config: Config, catalog: CatalogFiles) -> tuple[list[LogFile], str | None]:
    """Its files, and why logs cannot be joined to them, if so."""
    listed = find_files(catalog, config).files
    files = spark.map(lambda file: _read_through(reader.examine(file)), listed, sum(file.size for file in listed))
    for file in files:
        if file.cause:
            return [], f"its catalog, {file.name}, cannot be used: {file.cause}"
    numbered = [replace(file, delivery=number) for number, file in enumerate(files) if file.layout.has_rows]
    return numbered, None if numbered else f"its catalog, {catalog.path}, is missing or empty."


def _read_through(file: LogFile) -> LogFile:
    """An item that is dropped would leave its events without text for good, so a catalog must read cleanly."""
    for rows in () if file.cause else reader.read(file, filled(file.layout.types, {}), Split()):
        if rows[REASON].null_count < len(rows):
            fault = rows.select([REASON, VALUE, ROWS])[:1].to_pylist()[0]
            is_row = fault[ROWS] is None
            return replace(file, cause=f'a row has {fault[REASON]}: "{fault[VALUE]}".' if is_row else fault[REASON])
    return file

"""What each source holds now, beside what the ledger says that it has delivered."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from longhist.jobs.config import Config
from longhist.jobs.config.sources import Files
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.logs.discovery import Listing, find_files
from longhist.jobs.ingest.logs.log_file import Layout, LogFile
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse.ledger import Delivery, Ledger

GONE = "gone"


@dataclass(frozen=True)
class Sources:
    files: list[LogFile]
    ledger: Ledger  # with `renamed` in it
    renamed: list[Delivery]  # entries to commit, of files that go by another name since the config moved


def list_sources(spark: Spark, config: Config, ledger: Ledger) -> Sources:
    if not config.sources:
        raise UsageError(f"{config.file} has no sources. Add a table such as [sources.impressions], with a `path`.")
    files, renamed = list[LogFile](), list[Delivery]()
    for name, source in config.sources.items():
        listing = _partitions(spark, config, ledger, name) if source.table else find_files(source, config)
        found = compare(listing, ledger, name, source)
        files, ledger, renamed = files + found.files, found.ledger, renamed + found.renamed
    return Sources(files, ledger, renamed)


def compare(listing: Listing, ledger: Ledger, name: str, settings: Files) -> Sources:
    """One source. What has left a table is among its files, as an empty one: a backfill then withdraws its rows."""
    files = [replace(file, source=name) for file in listing.files]
    if renamed := _renamed(files, ledger, name):
        ledger = Ledger(pa.concat_tables([ledger.rows, Ledger.rows_for(renamed, "")]))
    if listing.table is not None:
        files += _gone(listing, ledger, name, settings)
    return Sources(files, ledger, renamed)


def is_as_read(ledger: Ledger, file: LogFile) -> bool:
    """A refused file is not: it is tried on every run, so that the run stays red until someone has dealt with it."""
    settled = [old for old in ledger.of_file(file.source, file.name) if old.state in ("landed", "retracted")]
    same_size = [old for old in settled if old.size == file.size]
    if file.format == "table":  # hashes of different mappings' inputs cannot be compared
        return any(
            (old.content, old.modified_at) == (file.content, file.modified_at)
            or old.mapping != mapping_of(file.settings)
            for old in same_size
        )
    return any(file.is_of_table or old.modified_at == file.modified_at for old in same_size)


def mapping_of(source: Files) -> str:
    """A hash of the settings that decide what a file's rows become."""
    ignored = {"path": True, "table": True, "overdue_after": True, "catalog": {"path"}}
    return digest(source.model_dump(mode="json", exclude_defaults=True, exclude=ignored)).hex()[:16]  # type: ignore[arg-type]


def digest(parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def _partitions(spark: Spark, config: Config, ledger: Ledger, name: str) -> Listing:
    session, source = spark.session, config.sources[name]
    from longhist.jobs.ingest.mapping.tables import list_partitions

    mapping = mapping_of(source)
    read = {old.file: old for old in ledger.landed if (old.source, old.mapping) == (name, mapping)}
    return Listing(list_partitions(session, name, source, read), f"{source.table}/")


def _gone(listing: Listing, ledger: Ledger, name: str, settings: Files) -> list[LogFile]:
    listed = {file.name for file in listing.files}
    left = {
        old.file: old
        for old in ledger.landed
        if old.source == name
        and old.content != GONE
        and old.file.startswith(listing.table or "")
        and old.file not in listed
    }
    # If the table has only grown or been compacted since a file was read, its rows are in the table's other files.
    versions = listing.versions_since_change() if left else ()
    return [
        LogFile(
            uri=file,
            name=file,
            size=0,
            modified_at=0,
            format=GONE,
            settings=settings,
            source=name,
            content=GONE,
            supersedes=frozenset([old.content] if old.modified_at in versions else []),
            layout=Layout(has_rows=False),
        )
        for file, old in left.items()
    ]


def _renamed(files: Sequence[LogFile], ledger: Ledger, name: str) -> list[Delivery]:
    """Names are relative to the config, so they change when it moves. Only their start does: the source's root.

    An earlier root is known by its files: they have the same names below it, and most have the same size or path.
    """
    below = {file.below_root: file for file in files if file.below_root}
    listed = {file.name for file in files}
    unlisted = [old for old in ledger if old.source == name and old.file not in listed]
    if not below or not unlisted:
        return []
    evidence: Counter[str] = Counter()
    for old_name, size in {old.file: old.size for old in unlisted}.items():
        for root, rest in _cuts(old_name):
            if (file := below.get(rest)) and not ledger.of_file(name, file.name):
                old_path = re.sub(r"^(\.\./|/)+", "", os.path.normpath(old_name))
                same_path = os.path.normpath(file.uri).endswith(f"/{old_path}")
                evidence[root] += 1 if same_path or size == file.size else -1
    if not (earlier_roots := list(+evidence)):
        return []
    any_file = next(iter(below.values()))
    new_root, renamed = any_file.name.removesuffix(any_file.below_root), []
    for old in unlisted:
        root = max(
            (root for root in [*earlier_roots, new_root] if old.file.startswith(root)), key=len, default=new_root
        )
        if root != new_root and not ledger.of_file(name, new_name := new_root + old.file.removeprefix(root)):
            renamed.append(replace(old, file=new_name, read_at=old.read_at + 1))  # the later entry stands
    return renamed


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each way to read it as a root and the rest."""
    for at in (0, *(slash.end() for slash in re.finditer("/", name))):
        yield name[:at], name[at:]

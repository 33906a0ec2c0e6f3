"""Which files a `path` in the config means."""

import fnmatch
import glob
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from fsspec import AbstractFileSystem
from pyarrow import fs

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.config.sources import Files
from longhist.jobs.errors import TransientError, UsageError
from longhist.jobs.ingest.logs import delta, iceberg
from longhist.jobs.ingest.logs.log_file import COMPRESSIONS, LogFile

FORMATS = {
    **dict.fromkeys([".csv", ".txt"], "csv"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".orc": "orc",
    ".avro": "avro",
}
UNFINISHED = (".tmp", ".part", ".partial", ".inprogress", "._COPYING_", ".crc", "~", "_$folder$")


@dataclass(frozen=True)
class Listing:
    files: list[LogFile]
    table: str | None = None  # if they are a table's, what all their names start with
    # The table's versions since which rows have only been added or compacted.
    versions_since_change: Callable[[], Collection[int]] = tuple


def find_files(settings: Files, config: Config) -> Listing:
    for table in (delta, iceberg):
        if root := table.root_of(settings):
            prefix = ledger_name(f"{root}/", config)
            files, versions = table.list_files(root, settings)
            named = [replace(file, name=prefix + file.below_root) for file in files]
            return Listing(sorted(named, key=lambda file: file.name), prefix, versions)

    root, found = _glob(settings.path, config.warehouse)
    _refuse_table_insides(settings.path, found)
    return Listing(
        [
            LogFile(
                uri=(uri := storage.child(settings.path, info.path)),
                name=ledger_name(uri, config),
                size=info.size,
                modified_at=info.mtime_ns // 1000,
                format=settings.format or format_of(info.base_name),
                settings=settings,
                below_root=info.path.removeprefix(f"{root}/") if info.path != root else info.base_name,
            )
            for info in sorted(found, key=lambda info: info.path)
        ]
    )


def ledger_name(uri: str, config: Config) -> str:
    """Relative to the config where it can be, so that a project can move with its logs."""
    return uri.removeprefix(f"{config.file.parent.resolve()}/").removeprefix("./")


def format_of(name: str) -> str | None:
    suffixes = [suffix for suffix in PurePosixPath(name.lower()).suffixes if suffix not in COMPRESSIONS]
    return FORMATS.get(suffixes[-1]) if suffixes else None


def _glob(pattern: str, warehouse: str) -> tuple[str, Collection[fs.FileInfo]]:
    """The start of `pattern` that exists as it is spelt, brackets and all; and the files. A folder means all in it."""
    files, path = storage.locate(pattern)
    root, parts = PurePosixPath(path.removesuffix("/**")), list[str]()
    while root.name and (re.search(r"[*?]", str(root)) or not storage.exists(storage.child(pattern, str(root)))):
        root, parts = root.parent, [root.name if root.name == "**" else re.sub(r"\*+", "*", root.name), *parts]
    if not (root.name or root.is_absolute()) or (parts and not glob.has_magic("".join(parts))):
        return str(root), []
    visible = _VisibleFiles(pattern, warehouse)
    matches = (
        [entry["info"] for entry in visible.glob("/".join([glob.escape(str(root)), *parts]), detail=True).values()]
        if parts
        else [files.get_file_info(str(root))]
    )
    found = {info.path: info for info in matches if info.is_file}
    for folder in (info for info in matches if info.type == fs.FileType.Directory):
        found |= {name: entry["info"] for name, entry in visible.find(folder.path, detail=True).items()}
    return str(root), found.values()


class _VisibleFiles(AbstractFileSystem):  # type: ignore[misc]
    """The storage as fsspec's glob should see it: without the warehouse, and without markers that are not named."""

    cachable = False

    def __init__(self, pattern: str, warehouse: str) -> None:
        super().__init__()
        self._pattern, self._warehouse = pattern, warehouse
        self._parts = storage.locate(pattern)[1].split("/")

    def info(self, path: str, **_: object) -> dict[str, Any]:
        return self._entry(storage.locate(self._pattern)[0].get_file_info(path or "/"))

    def ls(self, path: str, **_: object) -> list[dict[str, Any]]:
        uri = storage.child(self._pattern, path or "/")
        try:
            entries = [] if uri == self._warehouse else storage.listing(uri)
        except OSError as error:  # fsspec would take it for an empty folder
            levels = zip(path.split("/"), itertools.takewhile("**".__ne__, self._parts), strict=False)
            if not all(name == part or fnmatch.fnmatchcase(name, part) for name, part in levels):
                return []  # a neighbour, which holds no match
            raise TransientError(f"{uri} cannot be listed: {error}") from None
        return [self._entry(info) for info in entries if info.base_name in self._parts or not _is_marker(info)]

    def _entry(self, info: fs.FileInfo) -> dict[str, Any]:
        kind = {fs.FileType.File: "file", fs.FileType.Directory: "directory"}.get(info.type, "other")
        return {"name": info.path, "type": kind, "size": info.size, "info": info}


def _is_marker(entry: fs.FileInfo) -> bool:
    name = entry.base_name
    if name.startswith((".", "~$")) or name.endswith(UNFINISHED):
        return True
    return name.startswith("_") and not (format_of(name) if entry.is_file else "=" in name)


def _refuse_table_insides(pattern: str, found: Iterable[fs.FileInfo]) -> None:
    """A table's folder keeps the files of rows that have been deleted or changed."""
    data = (info for info in found if format_of(info.base_name) in ("parquet", "orc", "avro"))
    for folder in sorted({parent for info in data for parent in PurePosixPath(info.path).parents if parent.name}):
        uri, kind = storage.child(pattern, str(folder)), None
        if delta.is_table(uri):
            kind = "a Delta"
        elif folder.name in ("data", "metadata") and iceberg.is_table(
            uri := storage.child(pattern, str(folder.parent))
        ):
            kind = "an Iceberg"
        elif storage.exists(f"{storage.child(pattern, str(folder))}/.hoodie"):
            raise UsageError(
                f"{pattern} holds a Hudi table, whose old file versions would be read too. "
                "Set `table` to its name in Spark's catalog, in place of `path`."
            )
        if kind:
            raise UsageError(
                f'{pattern} reaches inside {kind} table, and would read deleted rows. Set path = "{uri}" instead.'
            )

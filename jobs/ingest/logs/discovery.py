"""Which files a `path` in the config means."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from pyarrow import fs

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.config.sources import Files
from longhist.jobs.errors import UsageError

FORMATS = {
    **dict.fromkeys([".csv", ".txt"], "csv"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
UNFINISHED = (".tmp", ".part", ".partial", ".inprogress", "._COPYING_", ".crc", "~", "_$folder$")


@dataclass(frozen=True)
class LogFile:
    uri: str
    name: str  # as the ledger and messages have it
    size: int
    modified_at: int
    format: str | None

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.uri).suffix.lower())

    @property
    def folder_values(self) -> dict[str, str | None]:
        """The columns that folders such as `dt=2027-01-31` stand for."""
        pairs = (folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder)
        return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def find_files(files: Files, config: Config) -> list[LogFile]:
    is_delta = files.format == "delta" or storage.exists(f"{files.path}/_delta_log")
    found = _delta_files(files.path) if is_delta else _glob(files.path, config.warehouse)
    by_uri = {storage.child(files.path, info.path): info for info in found}
    return [
        LogFile(
            uri,
            ledger_name(uri, config),
            info.size,
            info.mtime_ns // 1000,
            "parquet" if is_delta else files.format or _format_of(info.base_name),
        )
        for uri, info in sorted(by_uri.items())
    ]


def ledger_name(uri: str, config: Config) -> str:
    """Relative to the config where it can be, so that a project can move without its logs being read again."""
    return uri.removeprefix(f"{config.file.parent.resolve()}/").removeprefix("./")


def _format_of(name: str) -> str | None:
    suffixes = [suffix for suffix in PurePosixPath(name.lower()).suffixes if suffix not in COMPRESSIONS]
    return FORMATS.get(suffixes[-1]) if suffixes else None


def _glob(pattern: str, warehouse: str) -> list[fs.FileInfo]:
    """A name that exists stands for itself, brackets and all. A folder stands for every file below it."""
    files, path = storage.locate(pattern)
    root, parts = PurePosixPath(path), list[str]()
    while root.name and (re.search(r"[*?]", str(root)) or not storage.exists(storage.child(pattern, str(root)))):
        root, parts = root.parent, [root.name, *parts]

    def walk(here: fs.FileInfo, parts: list[str]) -> Iterator[fs.FileInfo]:
        if here.is_file:
            yield from () if parts else [here]
        elif here.type == fs.FileType.Directory and (uri := storage.child(pattern, here.path)) != warehouse:
            first, *rest = parts or ["*"]
            if first == "**":
                yield from walk(here, rest)
            for entry in storage.listing(uri):
                matches = fnmatch.fnmatchcase(entry.base_name, first) and not _is_marker(entry)
                if first == "**":
                    yield from walk(entry, parts) if matches else ()
                elif matches or entry.base_name == first:
                    yield from walk(entry, rest)

    found = list(walk(files.get_file_info(str(root)), parts)) if root.name or root.is_absolute() else []
    _refuse_table_insides(pattern, found)
    return found


def _is_marker(entry: fs.FileInfo) -> bool:
    name = entry.base_name
    if name.startswith("_"):
        return not (entry.is_file and _format_of(name))
    return bool(name.startswith((".", "~$")) or name.endswith(UNFINISHED))


def _refuse_table_insides(pattern: str, found: list[fs.FileInfo]) -> None:
    """A table's folder keeps the files of rows that have been deleted."""
    columnar = (info for info in found if _format_of(info.base_name) == "parquet")
    for folder in sorted({parent for info in columnar for parent in PurePosixPath(info.path).parents if parent.name}):
        uri = storage.child(pattern, str(folder))
        if storage.exists(f"{uri}/_delta_log"):
            raise UsageError(
                f'{pattern} reaches inside a Delta table, and would read deleted rows. Set path = "{uri}" instead.'
            )
        if folder.name == "data":
            metadata = storage.listing(storage.child(pattern, str(folder.with_name("metadata"))))
            if any(info.base_name.endswith(".metadata.json") for info in metadata):
                raise UsageError(
                    f"{pattern} reaches inside an Iceberg table, and would read deleted rows. "
                    "Export its rows to files, or to a Delta table."
                )


def _delta_files(uri: str) -> list[fs.FileInfo]:
    try:
        table = DeltaTable(uri, storage_options=storage.delta_options(uri))
    except DeltaError as error:
        raise UsageError(f"{uri} cannot be read as a Delta table: {error}") from None
    renames = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    if renames or "deletionVectors" in (table.protocol().reader_features or ()):
        raise UsageError(f"{uri} uses deletion vectors or column mapping, so its files alone would be misread.")
    files, root = storage.locate(uri)
    paths = pa.table(table.get_add_actions())["path"].to_pylist() if table.file_uris() else []
    return list(files.get_file_info([f"{root}/{unquote(path)}" for path in paths]))

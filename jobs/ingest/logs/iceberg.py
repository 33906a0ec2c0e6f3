"""An Iceberg table's current files, found from its folder with no catalog. PyIceberg reads each with its deletes."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
from pyarrow import fs

from longhist.jobs import storage
from longhist.jobs.config.sources import Files
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.logs.batches import evenly_sized
from longhist.jobs.ingest.logs.log_file import LogFile, Split, UnreadableError
from longhist.jobs.ingest.logs.streams import unavailable

if TYPE_CHECKING:
    from pyiceberg.io import FileIO
    from pyiceberg.table import FileScanTask
    from pyiceberg.table.metadata import TableMetadata

METADATA = ".metadata.json"
SCHEMES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}  # as Hadoop spells them in a table's metadata


def is_table(uri: str) -> bool:
    return bool(_metadata_files(uri))


def root_of(settings: Files) -> str | None:
    if settings.path.endswith(METADATA):
        return settings.path.rsplit("/", 2)[0]
    return settings.path if settings.format == "iceberg" or is_table(settings.path) else None


def list_files(root: str, settings: Files) -> tuple[list[LogFile], Callable[[], Collection[int]]]:
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable
    from pyiceberg.table.snapshots import Operation, ancestors_of

    location, io = settings.path if settings.path.endswith(METADATA) else _current_metadata(root), _file_io()
    try:
        metadata = FromInputFile.table_metadata(io.new_input(location))
        table = StaticTable(("logs", "logs"), metadata, location, io, NoopCatalog("logs"))
        tasks = list(table.scan().plan_files())
    except (ValueError, NotImplementedError, FileNotFoundError) as error:
        raise UsageError(
            f"{root} cannot be read as an Iceberg table: {error}\nIf Spark reads it, set `table` in place of `path`."
        ) from None

    def versions_since_change() -> Iterator[int]:
        for snapshot in ancestors_of(table.current_snapshot(), metadata):
            yield snapshot.snapshot_id
            if not snapshot.summary or snapshot.summary.operation not in (Operation.APPEND, Operation.REPLACE):
                return

    schema = table.schema().as_arrow()
    slim = metadata.model_copy(update={"snapshots": [], "snapshot_log": [], "metadata_log": []})  # it goes to executors
    files = []
    for task in tasks:
        name = task.file.file_path.removeprefix(f"{metadata.location}/")
        # With other rows deleted it is another file, and the one before it has left the table.
        if deletes := sorted(file.file_path for file in task.delete_files):
            name += f"#{hashlib.sha256(repr(deletes).encode()).hexdigest()[:8]}"
        files.append(
            LogFile(
                uri=task.file.file_path,
                name=name,
                below_root=name,
                size=task.file.file_size_in_bytes,
                modified_at=metadata.current_snapshot_id or 0,
                format="iceberg",
                settings=settings,
                table=IcebergData(schema, slim, task),
                content="immutable",
            )
        )
    return files, lambda: set(versions_since_change())


@dataclass(frozen=True)
class IcebergData:
    schema: pa.Schema
    metadata: "TableMetadata"
    task: "FileScanTask"

    def read(self, file: LogFile, columns: Collection[str], split: Split) -> Iterator[pa.Table]:
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan

        scan = ArrowScan(self.metadata, _file_io(), self.metadata.schema().select(*columns), AlwaysTrue())
        try:
            yield from evenly_sized(scan.to_record_batches([self.task]))
        except (FileNotFoundError, PermissionError, ValueError) as error:
            raise UnreadableError(f"it cannot be read as part of its table ({error}).") from None
        except OSError as error:
            raise unavailable(file, error) from None


def _current_metadata(root: str) -> str:
    versions = _metadata_files(root)
    if not versions:
        raise UsageError(f"{root} cannot be read as an Iceberg table: it has no metadata/*{METADATA}.")
    highest = max(number for number, _ in versions)
    newest = [uri for number, uri in versions if number == highest]
    if len(newest) > 1:
        raise UsageError(
            f"{root} has {len(newest)} metadata files of version {highest}, and only its catalog knows which was "
            "committed. Set `table`, or set `path` to that file."
        )
    return newest[0]


def _metadata_files(root: str) -> list[tuple[int, str]]:
    files, path = storage.locate(f"{root}/metadata")
    if files.get_file_info(path).type != fs.FileType.Directory:
        return []
    named = (
        (re.match(r"v?(\d+).*\.metadata\.json$", info.base_name), info) for info in storage.listing(f"{root}/metadata")
    )
    return [(int(match[1]), storage.child(root, info.path)) for match, info in named if match]


def _file_io() -> "FileIO":
    """PyIceberg's, on the file systems and credentials that all else uses."""
    from pyiceberg.io.pyarrow import PyArrowFileIO

    io = PyArrowFileIO()
    io.fs_by_scheme = lambda scheme, _=None: storage.locate(f"{SCHEMES.get(scheme, scheme)}://")[0]  # type: ignore[misc]
    return io

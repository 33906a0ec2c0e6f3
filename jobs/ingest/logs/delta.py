"""A Delta table's current files, read with their deletion vectors, column mapping and partition values."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from longhist.jobs import storage
from longhist.jobs.config.sources import Files
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.logs.columnar import row_groups
from longhist.jobs.ingest.logs.log_file import LogFile, Split
from longhist.model.inputs.history import Ints

READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
KEEPS_ROWS = ("OPTIMIZE", "VACUUM", "SET TBLPROPERTIES", "ADD COLUMN", "RENAME COLUMN", "UPGRADE PROTOCOL")


def is_table(uri: str) -> bool:
    return storage.exists(f"{uri}/_delta_log")


def root_of(settings: Files) -> str | None:
    return settings.path if settings.format == "delta" or is_table(settings.path) else None


def list_files(root: str, settings: Files) -> tuple[list[LogFile], Callable[[], Collection[int]]]:
    try:
        table = DeltaTable(root, storage_options=storage.delta_options(root))
        if unknown := set(table.protocol().reader_features or ()) - READER_FEATURES:
            raise UsageError(f"{root} uses {', '.join(sorted(unknown))}, so its files would be misread. Set `table`.")
        adds = pa.table(table.get_add_actions(flatten=False)).to_pylist() if table.file_uris() else []
        deleted = dict(_deleted_rows(table))
    except DeltaError as error:
        raise UsageError(f"{root} cannot be read as a Delta table: {error}") from None
    schema, table_id = pa.schema(table.schema().to_arrow()), table.metadata().id

    def number(version: int) -> int:
        """A table that is dropped and made again counts its versions from 0 once more."""
        return int.from_bytes(hashlib.sha256(f"{table_id} {version}".encode()).digest()[:7])

    def versions_since_change() -> Iterator[int]:
        for commit in table.history():
            yield number(commit["version"])
            modes = {str(commit.get("operationParameters", {}).get(key)) for key in ("mode", "outputMode")}
            if not (commit.get("operation", "").startswith(KEEPS_ROWS) or "Append" in modes):
                return

    files, base = [], unquote(table.table_uri).rstrip("/") + "/"
    for add in adds:
        path = unquote(add["path"])
        rows = deleted.pop(path if "://" in path else base + path, np.empty(0, np.int64))
        # With other rows deleted it is another file, and the one before it has left the table.
        name = path + (f"#{hashlib.sha256(rows.tobytes()).hexdigest()[:8]}" if len(rows) else "")
        files.append(
            LogFile(
                uri=path if "://" in path else f"{root}/{path}",
                name=name,
                below_root=name,
                size=add["size_bytes"],
                modified_at=number(table.version()),
                format="delta",
                settings=settings,
                table=DeltaData(schema, add.get("partition") or {}, rows),
                content="immutable",
            )
        )
    if deleted:
        raise UsageError(f"{root} has a deletion vector for {min(deleted)}, which is not among its files.")
    return files, lambda: set(versions_since_change())


@dataclass(frozen=True)
class DeltaData:
    schema: pa.Schema
    partition: Mapping[str, Any]
    deleted: Ints  # numbers of rows, in order

    def read(self, file: LogFile, columns: Collection[str], split: Split) -> Iterator[pa.Table]:
        fields = [self.schema.field(column) for column in columns]
        for first, stored in row_groups(file, list(map(_physical_name, fields)), split):
            rows = pa.table({field.name: self._column(stored, field) for field in fields})
            start, stop = np.searchsorted(self.deleted, [first, first + len(rows)])
            kept = np.ones(len(rows), bool)
            kept[self.deleted[start:stop] - first] = False
            yield rows.filter(kept)

    def _column(self, stored: pa.Table, field: pa.Field) -> pa.Array:
        logical = _named(field.type, lambda inner: inner.name)
        if field.name in self.partition or _physical_name(field) not in stored.column_names:
            return pa.repeat(pa.scalar(self.partition.get(field.name), logical), len(stored))
        options = pc.CastOptions(_named(field.type, _physical_name), allow_time_truncate=True)
        return stored[_physical_name(field)].combine_chunks().cast(options=options).view(logical)


def _deleted_rows(table: DeltaTable) -> Iterator[tuple[str, Ints]]:
    for batch in map(pa.record_batch, table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            yield unquote(uri), np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))


def _physical_name(field: pa.Field) -> str:
    return str((field.metadata or {}).get(b"delta.columnMapping.physicalName", b"").decode() or field.name)


def _named(kind: pa.DataType, name: Callable[[pa.Field], str]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct({name(field): _named(field.type, name) for field in kind})
    if pa.types.is_map(kind):
        return pa.map_(_named(kind.key_type, name), _named(kind.item_type, name))
    return pa.list_(_named(kind.value_type, name)) if pa.types.is_list(kind) else kind

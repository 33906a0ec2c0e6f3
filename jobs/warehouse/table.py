"""A Delta table as a set of files. Whoever has the rows writes the files; one commit then makes them visible."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction

from longhist.jobs.errors import JobError
from longhist.jobs.storage import exists
from longhist.jobs.warehouse.parquet import DataFile, Folder

FORMAT_VERSION = 1
FORMAT_PROPERTY = "longhist.formatVersion"


@dataclass(frozen=True)
class Snapshot:
    version: int
    files: list[DataFile]

    def of(self, partition: str) -> list[DataFile]:
        return [file for file in self.files if file.partition == partition]


@dataclass(frozen=True)
class Table:
    uri: str
    partition_by: str
    schema: pa.Schema

    def folder(self, partition: str, schema: pa.Schema, label: str = "part") -> Folder:
        return Folder(self.uri, f"{self.partition_by}={partition}", schema, label)

    def snapshot(self, version: int | None = None) -> Snapshot:
        """A table that nothing has been written to is empty, at version -1. Reading never creates it."""
        if version == -1 or not self._exists():
            return Snapshot(-1, [])
        with self._plain_errors():
            table = self._open(version)
            adds = pa.table(table.get_add_actions(flatten=True)).to_pylist() if table.file_uris() else []
        files = [
            DataFile(
                self.uri,
                unquote(add["path"]),
                add["size_bytes"],
                add["num_records"],
                add.get("min.slot") or 0,
                add.get("max.slot") or 0,
            )
            for add in adds
        ]
        return Snapshot(table.version(), sorted(files, key=lambda file: (file.first_slot, file.path)))

    def commit(self, add: Sequence[DataFile], remove: Sequence[DataFile] = (), **notes: int) -> None:
        """Appends never conflict with each other, nor with a rewrite of other files."""
        now = int(time.time() * 1000)
        actions: list[AddAction | RemoveAction] = [
            AddAction(file.path, file.size, {self.partition_by: file.partition}, now, True, self._stats(file))
            for file in add
        ]
        actions += [
            RemoveAction(file.path, True, now, file.size, {self.partition_by: file.partition}) for file in remove
        ]
        properties = CommitProperties(custom_metadata=dict(notes), max_commit_retries=200)
        with self._plain_errors():
            self._open_or_create().create_write_transaction(
                actions, "append", self.schema, [self.partition_by], commit_properties=properties
            )

    def replace(self, old: Sequence[DataFile], new: Sequence[DataFile]) -> bool:
        """Swap files for their rewrite, unless another upkeep has just done so."""
        if not set(old) <= set(self.snapshot().files):
            return False
        try:
            self.commit(new, old)
        except JobError as error:
            if not isinstance(error.__cause__, CommitFailedError):
                raise
            return False
        return True

    def vacuum(self, after: timedelta) -> int:
        """Delete what left the table, or never joined it, longer ago than `after`."""
        if not self._exists():
            return 0
        hours = after // timedelta(hours=1)
        with self._plain_errors():
            return len(self._open().vacuum(hours, dry_run=False, enforce_retention_duration=False, full=True))

    def id(self) -> str:
        with self._plain_errors():
            return str(self._open_or_create().metadata().id)

    def _exists(self) -> bool:
        with self._plain_errors():
            return exists(f"{self.uri}/_delta_log") and DeltaTable.is_deltatable(self.uri, delta_options())

    def _open(self, version: int | None = None) -> DeltaTable:
        table = DeltaTable(self.uri, version=version, storage_options=delta_options())
        found = table.metadata().configuration.get(FORMAT_PROPERTY)
        if found is None:
            raise JobError(f"{self.uri} is a Delta table that longhist did not write. Choose another warehouse.")
        if int(found) > FORMAT_VERSION:
            raise JobError(f"{self.uri} has format {found}; this release reads up to {FORMAT_VERSION}. Upgrade it.")
        if table.protocol().reader_features and "deletionVectors" in (table.protocol().reader_features or ()):
            raise JobError(f"{self.uri} has deletion vectors, which longhist would ignore. Only longhist may write it.")
        return table

    def _open_or_create(self) -> DeltaTable:
        if not self._exists():
            try:
                DeltaTable.create(
                    self.uri,
                    self.schema,
                    partition_by=self.partition_by,
                    configuration={FORMAT_PROPERTY: str(FORMAT_VERSION)},
                    storage_options=delta_options(),
                    commit_properties=CommitProperties(max_commit_retries=0),
                    raise_if_key_not_exists=False,
                )
            except DeltaError:
                if not self._exists():  # else another process created it first
                    raise
        return self._open()

    def _stats(self, file: DataFile) -> str:
        # Only the slot: the log outlives erasures, so it must hold no id or text.
        span = {"minValues": {"slot": file.first_slot}, "maxValues": {"slot": file.last_slot}}
        return json.dumps({"numRecords": file.rows} | (span if "slot" in self.schema.names else {}))

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except DeltaError as error:
            raise JobError(f"{self.uri}: {error}") from error


def delta_options() -> dict[str, str]:
    """delta-rs reads the same AWS variables as pyarrow, but wants to be told that an http:// endpoint is meant."""
    return {"allow_http": "true"} if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://") else {}


def columns(*schemas: pa.Schema, partition_by: str) -> pa.Schema:
    """The schema of a table whose partitions hold different columns."""
    return pa.unify_schemas([*schemas, pa.schema({partition_by: pa.string()})])

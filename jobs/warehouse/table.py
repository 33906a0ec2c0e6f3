"""A Delta table as a set of files. Whoever has the rows writes the files; one commit then makes them visible."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction

from longhist.jobs import storage
from longhist.jobs.errors import JobError, TransientError
from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.parquet import DataFile, Folder
from longhist.model.inputs.history import from_micros

FORMAT_VERSION = 1
FORMAT_PROPERTY = "longhist.formatVersion"
COMMIT_ATTEMPTS = 200
MIN_LOG_DAYS = 30  # Delta's default
KEEP_THE_LOG = PostCommitHookProperties(cleanup_expired_logs=False)  # upkeep trims it, since it knows what is pinned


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
    _snapshots: dict[object, Snapshot] = field(default_factory=dict, compare=False, repr=False)  # the last one read

    def folder(self, partition: str, schema: pa.Schema, label: str = "part") -> Folder:
        return Folder(self.uri, f"{self.partition_by}={partition}", schema, label)

    def snapshot(self, version: int | None = None) -> Snapshot:
        """A table that nothing has been written to is empty, at version -1. Reading never creates it."""
        if known := self._cached(version):
            return known
        if version == -1 or not self._exists():
            return Snapshot(-1, [])
        with self._plain_errors():
            snapshot = self._snapshot(self._open(version))
        if stamp := self._stamp(snapshot.version):
            self._snapshots.clear()
            self._snapshots[stamp] = snapshot
        return snapshot

    def commit(
        self,
        add: Sequence[DataFile],
        remove: Sequence[DataFile] = (),
        *,
        data_change: bool = True,
        only_if: Callable[[Snapshot], bool] | None = None,
    ) -> bool:
        """Commit, unless `only_if` is false of the very version that it would follow. Returns whether it did."""
        properties = CommitProperties(max_commit_retries=0 if only_if else COMMIT_ATTEMPTS)
        with self._plain_errors():
            table = self._open_or_create()
            for _ in range(COMMIT_ATTEMPTS):
                if only_if and not only_if(self._cached(table.version()) or self._snapshot(table)):
                    return False
                read_version = table.version()
                try:
                    table.create_write_transaction(
                        self._actions(add, remove, data_change),
                        "append",
                        self.schema,
                        [self.partition_by],
                        commit_properties=properties,
                        post_commithook_properties=KEEP_THE_LOG,
                    )
                except CommitFailedError:
                    table.update_incremental()
                    if table.version() == read_version:  # so it was not a race that it lost
                        raise
                else:
                    self._sync_log(read_version + 1)
                    return True
        raise TransientError(f"{self.uri}: other jobs committed first, {COMMIT_ATTEMPTS} times over. Run this again.")

    def replace(
        self,
        old: Sequence[DataFile],
        new: Sequence[DataFile],
        relies_on: Sequence[DataFile] = (),
        *,
        alters_rows: bool = False,
    ) -> bool:
        """Swap files for their rewrite, unless one of them, or of `relies_on`, is gone. Returns whether it did."""
        paths = {file.path for file in [*old, *relies_on]}
        drops_rows = sum(file.rows for file in old) != sum(file.rows for file in new)
        return self.commit(
            new,
            old,
            data_change=alters_rows or drops_rows,
            only_if=lambda snapshot: paths <= {file.path for file in snapshot.files},
        )

    def trim_log(self, horizon: datetime) -> None:
        """Drop old commits from the Delta log, but none that is needed to read the table as of `horizon`."""
        if not self._exists():
            return
        key, days = "delta.logRetentionDuration", max(MIN_LOG_DAYS, (datetime.now(UTC) - horizon).days + 1)
        with self._plain_errors():
            table = self._open()
            if table.metadata().configuration.get(key, f"interval {MIN_LOG_DAYS} days") != f"interval {days} days":
                table.alter.set_table_properties(
                    {key: f"interval {days} days"}, post_commithook_properties=KEEP_THE_LOG
                )
            table.cleanup_metadata()

    def id(self) -> str:
        with self._plain_errors():
            return str(self._open_or_create().metadata().id)

    def _cached(self, version: int | None) -> Snapshot | None:
        """Replaying the log is most of what a small job costs, and a job asks many times."""
        for stamp, known in list(self._snapshots.items()):
            is_wanted = version == known.version or (version is None and not self._stamp(known.version + 1))
            if is_wanted and self._stamp(known.version) == stamp:
                return known
        return None

    def _stamp(self, version: int) -> tuple[int, int] | None:
        """The time and size of a commit's file, which a restore from a backup would change. None if there is none."""
        files, path = storage.locate(f"{self.uri}/_delta_log/{version:020}.json")
        info = files.get_file_info(path)
        return (info.mtime_ns, info.size) if info.is_file else None

    def _exists(self) -> bool:
        if storage.exists(f"{self.uri}/_delta_log/_last_checkpoint"):  # this spares a listing of a long log
            return True
        with self._plain_errors():
            has_log = storage.exists(f"{self.uri}/_delta_log")
            return has_log and DeltaTable.is_deltatable(self.uri, storage.delta_options(self.uri))

    def _open(self, version: int | None = None) -> DeltaTable:
        table = DeltaTable(self.uri, version=version, storage_options=storage.delta_options(self.uri))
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
                    storage_options=storage.delta_options(self.uri),
                    commit_properties=CommitProperties(max_commit_retries=0),
                    raise_if_key_not_exists=False,
                )
            except DeltaError:
                if not self._exists():  # else another process created it first
                    raise
            self._sync_log(0)
        return self._open()

    def _snapshot(self, table: DeltaTable) -> Snapshot:
        adds = pa.table(table.get_add_actions(flatten=True) if table.file_uris() else {"path": []})

        def numbers(name: str, default: int | None = None) -> list[int | None]:
            column = adds[name].cast(pa.int64()).to_pylist() if name in adds.column_names else [None] * len(adds)
            return [default if number is None else number for number in column]

        fields = [
            map(unquote, adds["path"].to_pylist()),
            *(numbers("size_bytes"), numbers("num_records")),
            *(numbers("min.slot", 0), numbers("max.slot", slots.SLOTS - 1)),
            *(numbers("min.timestamp"), numbers("max.timestamp")),
        ]
        files = list(map(functools.partial(DataFile, self.uri), *fields))
        return Snapshot(table.version(), sorted(files, key=lambda file: (file.first_slot, file.path)))

    def _actions(
        self, add: Sequence[DataFile], remove: Sequence[DataFile], data_change: bool
    ) -> list[AddAction | RemoveAction]:
        now, by = int(time.time() * 1000), self.partition_by
        return [
            *(AddAction(new.path, new.size, {by: new.partition}, now, data_change, self._stats(new)) for new in add),
            *(RemoveAction(old.path, data_change, now, old.size, {by: old.partition}) for old in remove),
        ]

    def _stats(self, file: DataFile) -> str:
        # Only slots and whole hours: the log outlives erasures, so it must hold no id or text.
        lowest: dict[str, object] = {}
        highest: dict[str, object] = {}
        if "slot" in self.schema.names:
            lowest["slot"], highest["slot"] = file.first_slot, file.last_slot
        if file.first_at is not None and file.last_at is not None:
            lowest["timestamp"], highest["timestamp"] = (
                from_micros(hour).isoformat() for hour in (file.first_at, file.last_at)
            )
        return json.dumps({"numRecords": file.rows, "minValues": lowest, "maxValues": highest, "tightBounds": False})

    def _sync_log(self, version: int) -> None:
        """From this version on, since an append that lost a race has taken a later one."""
        if not storage.is_local(self.uri):
            return
        log = f"{self.uri}/_delta_log"
        while storage.exists(f"{log}/{version:020}.json"):
            for name in (f"{version:020}.json", f"{version:020}.checkpoint.parquet", "_last_checkpoint"):
                with contextlib.suppress(FileNotFoundError):
                    storage.sync(f"{log}/{name}")
            version += 1
        storage.sync(log)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except DeltaError as error:
            raise TransientError(f"{self.uri}: {error}") from error


def columns(*schemas: pa.Schema, partition_by: str) -> pa.Schema:
    """The schema of a table whose partitions hold different columns."""
    return pa.unify_schemas([*schemas, pa.schema({partition_by: pa.string()})])

"""Whether Redis was filled from this warehouse: not from a copy of it, nor from a state that a restore has undone."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from longhist.featurestore import Commit, Erasure, Origin, StoreWriter
from longhist.jobs import storage
from longhist.jobs.errors import JobError
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.erasures import ERASURE_SCHEMA
from longhist.jobs.warehouse.parquet import read_all
from longhist.jobs.warehouse.table import Snapshot, Table
from longhist.model.inputs.history import micros_of

RECOVERING = Commit(2**40, "")
"""No table has this commit. `recover` records it while it works, so that other jobs refuse until it has finished."""


class DivergedError(JobError):
    """Redis and the warehouse no longer share a history."""


def require_same_origin(writer: StoreWriter, warehouse: Warehouse) -> None:
    lacking = tables_behind_redis(writer, warehouse)
    origin = writer.origin.read()
    if origin and not set(origin.location) & set(location_of(warehouse)):
        raise DivergedError(
            f"Redis is filled from the warehouse at {origin.location[0]}, and {warehouse.uri} is a copy of it. "
            "Give a copy its own `name` or its own Redis. If it replaces the original, run `longhist recover`."
        )
    if lacking:
        raise DivergedError(
            f"Redis has seen changes to {', '.join(lacking)} that the warehouse lacks, as after a restore from a "
            "backup. Run `longhist recover`: it takes back the erasures, and rebuilds Redis from the warehouse."
        )


def tables_behind_redis(writer: StoreWriter, warehouse: Warehouse) -> list[str]:
    """Redis is read first: it hears of a commit only after the commit, so other jobs cannot make it seem ahead."""
    state, origin = writer.state(), writer.origin.read()
    commits = origin.commits if origin else {}
    behind = {name for name, table in _tables(warehouse).items() if name in commits and not _has(table, commits[name])}
    if state and "rollout" not in commits:  # the origin was evicted, or release 0.1.0 wrote these keys
        rollout = warehouse.rollout.state()
        is_same = (state.live, set(state.served)) == (rollout.live, set(rollout.served))
        if state.sequence > rollout.sequence or (state.sequence == rollout.sequence and not is_same):
            behind.add("rollout")
    return sorted(behind)


def advance_origin(writer: StoreWriter, warehouse: Warehouse) -> None:
    """Send Redis the erasures that it has not had, and then each table's last commit."""
    tables = _tables(warehouse)
    snapshots = {name: table.snapshot() for name, table in tables.items()}
    if len(erasures := _unsent_erasures(writer, tables["erasures"], snapshots["erasures"])):
        writer.origin.add_erasures(list(_as_logged(erasures)))
        # Any record from before an older erasure has expired.
        recent = erasures.filter(pc.field("erased_at") > writer.now() - writer.expiry)
        writer.erase(recent["digest"].to_pylist(), micros_of(recent["erased_at"]))
    versions = {name: snapshot.version for name, snapshot in snapshots.items() if snapshot.version >= 0}
    commits = {name: Commit(version, _checksum(tables[name], version)) for name, version in versions.items()}
    writer.origin.advance(Origin(location_of(warehouse), commits))


def location_of(warehouse: Warehouse) -> list[str]:
    """Its URI, which a restore keeps; and on a volume an inode, which a rename or another mount point keeps."""
    if "://" in warehouse.uri.removeprefix("file://"):
        return [warehouse.uri]
    _, folder = storage.locate(warehouse.rollout.table.uri)
    return [warehouse.uri, f"inode {Path(folder).stat().st_ino}"]


def _tables(warehouse: Warehouse) -> dict[str, Table]:
    """Those that Redis's contents come from."""
    return {name: getattr(warehouse, name).table for name in ("erasures", "rollout", "timelines", "vectors")}


def _checksum(table: Table, version: int) -> str:
    return hashlib.sha256(storage.read_bytes(f"{table.uri}/_delta_log/{version:020}.json")).hexdigest()[:16]


def _has(table: Table, commit: Commit) -> bool:
    try:
        return _checksum(table, commit.version) == commit.checksum
    except FileNotFoundError:
        return table.snapshot().version > commit.version  # Delta deletes old entries of its log


def _unsent_erasures(writer: StoreWriter, table: Table, snapshot: Snapshot) -> pa.Table:
    origin = writer.origin.read()
    sent = origin.commits["erasures"].version if origin and "erasures" in origin.commits else -1
    if sent >= snapshot.version:
        return ERASURE_SCHEMA.empty_table()
    try:
        sent_files = set(table.snapshot(sent).files)
    except JobError:  # that version has left the log
        sent_files = set()
    return read_all([file for file in snapshot.files if file not in sent_files], ERASURE_SCHEMA)


def _as_logged(erasures: pa.Table) -> Iterator[Erasure]:
    times = micros_of(erasures["erased_at"]).tolist()
    return map(Erasure, erasures["digest"].to_pylist(), erasures["slot"].to_pylist(), times)

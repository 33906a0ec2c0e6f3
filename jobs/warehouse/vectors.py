"""`vectors`: what each model version made of each user. Rows are only appended, and a user's highest wins."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.jobs import storage
from longhist.jobs.warehouse import compaction
from longhist.jobs.warehouse.erasures import Erasures
from longhist.jobs.warehouse.parquet import DataFile, Folder, scan, size_of
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import TIME, Ints, micros_of

HEADER_SCHEMA = pa.schema(
    {
        "slot": pa.int64(),
        "user": pa.string(),
        # "encoded" has a vector; "renewed" moves an earlier row's vector to a new cutoff; "empty" has no history.
        "state": pa.string(),
        "cutoff": TIME,
        "timelines_version": pa.int64(),
        "fingerprint": pa.int64(),
        "last_event_at": TIME,
        "written_at": TIME,
    }
)
VECTOR_SCHEMA = HEADER_SCHEMA.append(pa.field("vector", pa.binary()))  # little-endian fp16
VECTOR_CHUNK_ROWS = 1 << 13
MAX_COMPACTED_BYTES = 128 << 20  # larger tiers are left to upkeep, so that a click refresh stays short


class VectorsTable:
    """A shard stages each file that it finishes, by a note. One task commits them all, so shards never conflict."""

    def __init__(self, warehouse: str) -> None:
        schema = columns(VECTOR_SCHEMA, partition_by="model_version")
        self.table = Table(f"{warehouse}/vectors", "model_version", schema)
        self._notes = f"{self.table.uri}/_finished"

    def folder(self, model_version: str, cutoff: int | None = None) -> Folder:
        """A file that is to be staged is labelled with its cutoff."""
        return self.table.folder(model_version, VECTOR_SCHEMA, "part" if cutoff is None else str(max(cutoff, 0)))

    def stage(self, files: Sequence[DataFile]) -> None:
        for file in files:
            storage.write_bytes(self._note(file), json.dumps(asdict(file) | {"table": None}).encode())

    def files(self, model_version: str, latest_cutoff: int) -> list[DataFile]:
        """Committed or only staged. Notes are read first: a file is committed before its note is deleted."""
        staged = [file for file in self.staged() if cutoff_of(file) <= latest_cutoff]
        known = {file.path: file for file in [*staged, *self.table.snapshot().files]}
        return [file for file in known.values() if file.partition == model_version]

    def commit(self, staged: Sequence[DataFile]) -> None:
        committed = {file.path for file in self.table.snapshot().files}
        if fresh := [file for file in staged if file.path not in committed]:
            self.table.commit(fresh)
        self.unstage(staged)

    def unstage(self, files: Sequence[DataFile]) -> None:
        for file in files:
            storage.delete(self._note(file))

    def staged(self) -> list[DataFile]:
        notes = storage.read_json_files(self._notes).values()
        return [DataFile(**note | {"table": self.table.uri}) for note in notes]

    def compact(self, model_version: str, erasures: Callable[[], Erasures]) -> None:
        """Each click refresh leaves a file, and each scan reads them all: they cannot wait for the weekly upkeep."""
        tiers = compaction.crowded_tiers(self.table.snapshot().of(model_version), compaction.MAX_OVERLAP)
        for tier in (tier for tier in tiers if size_of(tier) <= MAX_COMPACTED_BYTES):
            chunks, erased = scan((tier, VECTOR_SCHEMA), chunk_rows=VECTOR_CHUNK_ROWS), erasures()
            merged = (erased.apply(rows, "cutoff").sort_by("slot") for (rows,) in chunks)
            self.table.replace(tier, self.folder(model_version).write(merged))  # if it loses, another job has done so

    def _note(self, file: DataFile) -> str:
        return f"{self._notes}/{file.path.partition('/')[2]}.json"


def as_halves(vectors: NDArray[np.float32]) -> pa.Array:
    """A `vector` column."""
    with np.errstate(over="ignore"):  # the writer refuses what has overflowed
        halves = vectors.astype("<f2")
    fixed = pa.Array.from_buffers(pa.binary(halves[0].nbytes), len(halves), [None, pa.py_buffer(halves)])
    return fixed.cast(pa.binary())


def halves_of(column: pa.ChunkedArray) -> NDArray[np.float16]:
    """A `vector` column that has no nulls, as a matrix."""
    joined = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    _, offsets, content = joined.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[joined.offset, joined.offset + len(joined)]]
    return np.frombuffer(content[start:stop], "<f2").reshape(len(joined), -1)


def cutoff_of(staged: DataFile) -> int:
    return int(staged.label)


def current(rows: pa.Table, erasures: Erasures) -> pa.Table:
    """Each user's highest row, in order of slot, with the vector that it stands for if `rows` has vectors."""
    rows = erasures.apply(rows, "cutoff")
    highest, origin = highest_rows(rows)
    winners = rows.select(HEADER_SCHEMA.names).take(highest)
    return winners.append_column("vector", rows["vector"].take(origin)) if "vector" in rows.column_names else winners


def highest_rows(rows: pa.Table) -> tuple[Ints, Ints]:
    """For each user, in order of slot: the index of their highest row, and of the row that holds its vector."""
    if not len(rows):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    users = np.asarray(rows["user"].combine_chunks().dictionary_encode().indices)
    fingerprints, renewed = np.asarray(rows["fingerprint"]), np.asarray(pc.equal(rows["state"], "renewed"))

    # Among a user's rows with one fingerprint, a row that has the vector sorts first.
    order = np.lexsort([renewed, fingerprints, users])
    starts = np.r_[True, (np.diff(users[order]) != 0) | (np.diff(fingerprints[order]) != 0)]
    origin = np.empty(len(rows), np.int64)
    origin[order] = order[starts][np.cumsum(starts) - 1]

    rank = [micros_of(rows["written_at"]), np.asarray(rows["timelines_version"]), micros_of(rows["cutoff"])]
    order = np.lexsort([*rank, users, np.asarray(rows["slot"])])
    order = order[~renewed[origin[order]]]  # a renewal of a vector that upkeep has pruned stands for nothing
    highest = order[np.diff(users[order], append=-1) != 0]
    return highest, origin[highest]


def without_lapsed(winners: pa.Table, written_before: datetime) -> pa.Table:
    """An "empty" row is there to delete the user's vector from Redis. Once that vector has expired, it has no use."""
    lapsed = pc.and_(pc.equal(winners["state"], "empty"), pc.less(winners["written_at"], written_before))
    return winners.filter(pc.invert(lapsed)) if pc.any(lapsed).as_py() else winners

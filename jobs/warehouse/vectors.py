"""`vectors`: what each model version made of each user. Rows are only appended, and a user's highest wins."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.jobs import storage
from longhist.jobs.warehouse.erasures import Erasures
from longhist.jobs.warehouse.parquet import DataFile, Folder, scan
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import TIME, micros_of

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
SMALL_FILE_BYTES = 16 << 20
MAX_SMALL_FILES = 32


class VectorsTable:
    """Shards leave a note for each finished file, and one task commits them all, so none fights over the log."""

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

    def staged(self, before: datetime | None = None) -> list[DataFile]:
        files = []
        for info in storage.listing(self._notes):
            if info.extension == "json" and (before is None or info.mtime < before):
                with contextlib.suppress(FileNotFoundError):  # committed since the listing
                    note = json.loads(storage.read_bytes(f"{self._notes}/{info.base_name}"))
                    files.append(DataFile(**note | {"table": self.table.uri}))
        return files

    def gather_small_files(self, model_version: str, erasures: Erasures) -> None:
        """Each click refresh leaves a file, and each reader opens them all: they cannot wait for the weekly upkeep."""
        small = [file for file in self.table.snapshot().of(model_version) if file.size < SMALL_FILE_BYTES]
        if len(small) > MAX_SMALL_FILES:
            chunks = scan((small, VECTOR_SCHEMA), chunk_rows=VECTOR_CHUNK_ROWS)
            gathered = (erasures.apply(rows, "cutoff").sort_by("slot") for (rows,) in chunks)
            self.table.replace(small, self.folder(model_version).write(gathered))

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
    if not len(rows):
        return rows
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
    winners = rows.select(HEADER_SCHEMA.names).take(highest)
    if "vector" in rows.column_names:
        return winners.append_column("vector", rows["vector"].take(origin[highest]))
    return winners


def without_lapsed(winners: pa.Table, written_before: datetime) -> pa.Table:
    """An empty history is on record only to bury a vector, and Redis has let any older one expire."""
    return winners.filter((pc.field("state") != "empty") | (pc.field("written_at") >= written_before))

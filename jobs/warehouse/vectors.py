"""`vectors`: what each model version made of each user. Rows are only appended, and a user's highest wins."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.warehouse.erasures import Erasures
from longhist.jobs.warehouse.parquet import DataFile, Folder
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.history import TIME, micros_of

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


class VectorsTable:
    """Shards leave a note for each finished file, and one task commits them all, so none fights over the log."""

    def __init__(self, warehouse: str) -> None:
        schema = columns(VECTOR_SCHEMA, partition_by="model_version")
        self.table = Table(f"{warehouse}/vectors", "model_version", schema)
        self._notes = f"{self.table.uri}/_finished"

    def folder(self, model_version: str) -> Folder:
        return self.table.folder(model_version, VECTOR_SCHEMA)

    def stage(self, files: Sequence[DataFile]) -> None:
        for file in files:
            note = json.dumps(asdict(file) | {"table": None})
            storage.write_bytes(f"{self._notes}/{file.path.partition('/')[2]}.json", note.encode())

    def files(self, model_version: str) -> list[DataFile]:
        """Committed or only staged. Notes are read first: a file is committed before its note is deleted."""
        known = {file.path: file for file in [*self._staged().values(), *self.table.snapshot().files]}
        return [file for file in known.values() if file.partition == model_version]

    def commit_staged(self) -> None:
        if staged := self._staged():
            committed = {file.path for file in self.table.snapshot().files}
            if fresh := [file for file in staged.values() if file.path not in committed]:
                self.table.commit(fresh)
            for note in staged:
                storage.delete(note)

    def _staged(self) -> dict[str, DataFile]:
        staged = {}
        for note in (f"{self._notes}/{info.base_name}" for info in storage.listing(self._notes)):
            if note.endswith(".json"):
                with contextlib.suppress(FileNotFoundError):  # committed since the listing
                    staged[note] = DataFile(**json.loads(storage.read_bytes(note)) | {"table": self.table.uri})
        return staged


def current(rows: pa.Table, erasures: Erasures, latest_cutoff: int) -> pa.Table:
    """Each user's highest row, in order of slot, with the vector that it stands for if `rows` has vectors.

    Rows past `latest_cutoff` came from a clock that ran fast, and would outrank every honest run.
    """
    rows = erasures.apply(rows.filter(micros_of(rows["cutoff"]) <= latest_cutoff), "cutoff")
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

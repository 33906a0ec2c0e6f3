"""`erasures`: who asked to be forgotten, as a hash, and when. Every reader and writer applies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.featurestore import digest
from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.parquet import read_all
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import TIME, micros_of

ERASURE_SCHEMA = pa.schema({"slot": pa.int64(), "digest": pa.binary(), "erased_at": TIME})


@dataclass(frozen=True)
class Erasures:
    rows: pa.Table  # each user's latest

    @property
    def ranges(self) -> slots.Ranges:
        return [(slot, slot + 1) for slot in np.unique(self.rows["slot"]).tolist()]

    def cover(self, rows: pa.Table, time: str | None = "timestamp") -> NDArray[np.bool_]:
        """Which rows belong to a forgotten user, and have no `time` that is later than the erasure."""
        covered = np.zeros(len(rows), bool)
        suspects = np.flatnonzero(pc.is_in(rows["slot"], self.rows["slot"])) if len(self.rows) else ()
        if len(suspects):
            users = pc.fill_null(rows["user"].take(suspects), "").combine_chunks().dictionary_encode()
            digests = pa.array(map(digest, users.dictionary.to_pylist()), pa.binary())
            erased_at = self.rows["erased_at"].take(pc.index_in(digests, self.rows["digest"])).take(users.indices)
            times = rows[time].take(suspects) if time else erased_at
            covered[suspects] = np.asarray(pc.is_valid(erased_at)) & (micros_of(times) <= micros_of(erased_at))
        return covered

    def apply(self, rows: pa.Table, time: str | None = "timestamp") -> pa.Table:
        covered = self.cover(rows, time)
        return rows.filter(~covered) if covered.any() else rows


class ErasuresTable:
    def __init__(self, warehouse: str) -> None:
        self.table = Table(f"{warehouse}/erasures", "kind", columns(ERASURE_SCHEMA, partition_by="kind"))

    def load(self) -> Erasures:
        rows = read_all(self.table.snapshot().files, ERASURE_SCHEMA).sort_by([("erased_at", "descending")])
        return Erasures(rows.take(pc.index_in(pc.unique(rows["digest"]), rows["digest"])))

    def add(self, users: Sequence[str], at: datetime) -> Erasures:
        rows = pa.table([slots.of(users), list(map(digest, users)), [at] * len(users)], schema=ERASURE_SCHEMA)
        self.table.commit(self.table.folder("erasure", ERASURE_SCHEMA).write([rows.sort_by("slot")]))
        return Erasures(rows)

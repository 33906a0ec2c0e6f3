"""`erasures`: who asked to be forgotten, as a hash, and when. Every reader and writer applies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.featurestore import digest
from longhist.jobs.warehouse import compaction, slots
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import TIME, micros_of

ERASURE_SCHEMA = pa.schema({"slot": pa.int64(), "digest": pa.binary(), "erased_at": TIME})


@dataclass(frozen=True)
class Erasures:
    rows: pa.Table  # each user's latest

    @cached_property
    def ranges(self) -> slots.Ranges:
        """Where forgotten users' rows can be."""
        return slots.only(self.rows["slot"])

    def cover(self, rows: pa.Table, time: str | None = "timestamp") -> NDArray[np.bool_]:
        """Which rows belong to a forgotten user, and have no `time` that is later than the erasure."""
        covered, slot = np.zeros(len(rows), bool), np.asarray(rows["slot"], np.int64)
        if len(suspects := np.flatnonzero(slots.overlap(self.ranges, slot, slot))):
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

    def load(self, ranges: slots.Ranges = slots.ALL) -> Erasures:
        """Those of the users in `ranges`."""
        chunks = [rows for (rows,) in scan((self.table.snapshot().files, ERASURE_SCHEMA), ranges=ranges)]
        rows = pa.concat_tables([ERASURE_SCHEMA.empty_table(), *chunks]).sort_by([("erased_at", "descending")])
        return Erasures(rows.take(pc.index_in(pc.unique(rows["digest"]), rows["digest"])))

    def add(self, users: Sequence[str], at: datetime) -> Erasures:
        rows = pa.table([slots.of(users), list(map(digest, users)), [at] * len(users)], schema=ERASURE_SCHEMA)
        self.table.commit(self.table.folder("erasure", ERASURE_SCHEMA).write([rows.sort_by("slot")]))
        compaction.join_crowded(self.table, "erasure", ERASURE_SCHEMA)
        return Erasures(rows)

"""`erasures`: who asked to be forgotten, as a hash, and when. Every reader and writer applies them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.featurestore import digest
from longhist.jobs.warehouse import compaction, slots
from longhist.jobs.warehouse.parquet import ROW_GROUP_ROWS, DataFile, read_all, read_each
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import TIME, micros_of

ERASURE_SCHEMA = pa.schema({"slot": pa.int64(), "digest": pa.binary(), "erased_at": TIME})


@dataclass(frozen=True)
class Erasures:
    requests: pa.Table  # a user may have several

    @cached_property
    def rows(self) -> pa.Table:
        """Each user's latest, newest first."""
        rows = self.requests.sort_by([("erased_at", "descending")])
        return rows.take(pc.index_in(pc.unique(rows["digest"]), rows["digest"]))

    @cached_property
    def ranges(self) -> slots.Ranges:
        """Where forgotten users' rows can be."""
        return slots.only(self.requests["slot"])

    def cover(self, rows: pa.Table, time: str | None = "timestamp") -> NDArray[np.bool_]:
        """Which rows belong to a forgotten user, and have no `time` that is later than the erasure."""
        covered, slot = np.zeros(len(rows), bool), np.asarray(rows["slot"], np.int64)
        if len(suspects := np.flatnonzero(slots.overlap(self.ranges, slot, slot))):
            users = pc.fill_null(rows["user"].take(suspects), "").combine_chunks().dictionary_encode()
            digests = pa.array(map(digest, users.dictionary.to_pylist()), pa.binary())
            theirs = Erasures(self.requests.filter(pc.is_in(self.requests["digest"], digests))).rows
            erased_at = theirs["erased_at"].take(pc.index_in(digests, theirs["digest"])).take(users.indices)
            times = rows[time].take(suspects) if time else erased_at
            covered[suspects] = np.asarray(pc.is_valid(erased_at)) & (micros_of(times) <= micros_of(erased_at))
        return covered

    def apply(self, rows: pa.Table, time: str | None = "timestamp") -> pa.Table:
        covered = self.cover(rows, time)
        return rows.filter(~covered) if covered.any() else rows


@dataclass(frozen=True)
class StoredErasures:
    """The table's files. Each task loads the erasures of its own users."""

    files: Sequence[DataFile]

    def load(self, ranges: slots.Ranges = slots.ALL) -> Erasures:
        if sum(file.rows for file in self.files) > ROW_GROUP_ROWS:
            return _erasures_of(read_each(self.files, ERASURE_SCHEMA, ranges))
        slot = np.asarray(self._few["slot"], np.int64)
        return Erasures(self._few.filter(slots.overlap(ranges, slot, slot)))

    def between(self, after: datetime | None, until: datetime) -> Erasures:
        wanted = pc.field("erased_at") <= until
        if after:
            wanted &= pc.field("erased_at") > after
        return _erasures_of(rows.filter(wanted) for rows in read_each(self.files, ERASURE_SCHEMA))

    def newest(self, count: int) -> Erasures:
        kept = ERASURE_SCHEMA.empty_table()
        for rows in read_each(self.files, ERASURE_SCHEMA):
            rows = pa.concat_tables([kept, rows])
            kept = rows.take(np.argsort(micros_of(rows["erased_at"]))[-count:])
        return Erasures(kept)

    @cached_property
    def _few(self) -> pa.Table:
        """So few that any read would read them all, so they are read once."""
        return read_all(self.files, ERASURE_SCHEMA)


class ErasuresTable:
    def __init__(self, warehouse: str) -> None:
        self.table = Table(f"{warehouse}/erasures", "kind", columns(ERASURE_SCHEMA, partition_by="kind"))

    def stored(self) -> StoredErasures:
        return StoredErasures(self.table.snapshot().files)

    def load(self, ranges: slots.Ranges = slots.ALL) -> Erasures:
        """Those of the users in `ranges`."""
        return self.stored().load(ranges)

    def add(self, users: Sequence[str], at: datetime) -> Erasures:
        rows = pa.table([slots.of(users), list(map(digest, users)), [at] * len(users)], schema=ERASURE_SCHEMA)
        self.table.commit(self.table.folder("erasure", ERASURE_SCHEMA).write([rows.sort_by("slot")]))
        compaction.join_crowded(self.table, "erasure", ERASURE_SCHEMA)
        return Erasures(rows)


def _erasures_of(parts: Iterable[pa.Table]) -> Erasures:
    return Erasures(pa.concat_tables([ERASURE_SCHEMA.empty_table(), *parts]))

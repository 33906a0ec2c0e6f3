"""`timelines`: the rows of `events` in buckets of users, with the part of the ledger that has been merged."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.errors import JobError
from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.erasures import Erasures, ErasuresTable
from longhist.jobs.warehouse.events import COPY_SCHEMA, copy_columns
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA, Ledger
from longhist.jobs.warehouse.parquet import DataFile, read_all, scan
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import Timelines, micros_of, resolve


@dataclass(frozen=True)
class PinnedTimelines:
    """One version of the table. Later merges do not change what it reads."""

    version: int
    files: list[DataFile]
    ledger_files: list[DataFile]
    erasures: Erasures
    ads_surfaces: Collection[str]

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(read_all(self.ledger_files, LEDGER_SCHEMA))

    @cached_property
    def withdrawn(self) -> pa.Array:
        """`ledger.withdrawn`, without reading the entries, which are nearly all of the ledger's bytes."""
        return Ledger(read_all(self.ledger_files, pa.schema(map(LEDGER_SCHEMA.field, ("delivery", "state"))))).withdrawn

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def scan(self, ranges: slots.Ranges = slots.ALL) -> Iterator[Timelines]:
        """Whole users, a chunk at a time."""
        for (copies,) in scan((self.files, COPY_SCHEMA), ranges=ranges):
            if timelines := self.resolve(copies):
                yield timelines

    def count_users(self) -> int:
        """At most: forgotten users count until upkeep has run."""
        return sum(pc.count_distinct(rows["user"]).as_py() for (rows,) in scan((self.files, copy_columns("user"))))

    def of(self, users: Sequence[str]) -> Timelines:
        """Those of `users` who have events."""
        chunks = [copies for (copies,) in scan((self.files, COPY_SCHEMA), ranges=slots.around(users))]
        copies = pa.concat_tables([COPY_SCHEMA.empty_table(), *chunks])
        return self.resolve(copies.filter(pc.is_in(copies["user"], pa.array(users, pa.string()))))

    def resolve(self, copies: pa.Table) -> Timelines:
        timelines = resolve(standing(copies, self.withdrawn, self.erasures), self.ads_surfaces)
        # By slot and id, so that how the rows arrived and were compacted leaves no trace in the order of users.
        users = pa.table({"slot": slots.of(timelines.users.to_pylist()), "user": timelines.users})
        order = np.asarray(pc.sort_indices(users, [("slot", "ascending"), ("user", "ascending")]), np.int64)
        return timelines if (np.diff(order) == 1).all() else timelines.take(order)


class TimelinesTable:
    def __init__(self, warehouse: str, erasures: ErasuresTable, ads_surfaces: Collection[str]) -> None:
        self.table = Table(f"{warehouse}/timelines", "kind", columns(COPY_SCHEMA, LEDGER_SCHEMA, partition_by="kind"))
        self._erasures, self._ads_surfaces = erasures, ads_surfaces

    def pin(self, version: int | None = None, ranges: slots.Ranges = slots.ALL) -> PinnedTimelines:
        """With `ranges`, only those users' erasures are read, so only those users may be."""
        snapshot, erasures = self.table.snapshot(version), self._erasures.load(ranges)
        return PinnedTimelines(
            snapshot.version, snapshot.of("event"), snapshot.of("ledger"), erasures, self._ads_surfaces
        )

    def can_read(self, version: int) -> bool:
        """Whether upkeep has left all of this version's files."""
        try:
            return storage.all_exist([file.uri for file in self.table.snapshot(version).files])
        except JobError:  # the log no longer reaches back to it
            return False


def standing(copies: pa.Table, withdrawn: pa.Array, erasures: Erasures, not_before: int | None = None) -> pa.Table:
    """The rows that still count."""
    if len(withdrawn):
        copies = copies.filter(pc.invert(pc.is_in(copies["delivery"], withdrawn)))
    if not_before is not None:
        copies = copies.filter(micros_of(copies["timestamp"]) >= not_before)
    return erasures.apply(copies)


@dataclass(frozen=True)
class RowFilter:
    """`standing`, for a rewrite of files."""

    withdrawn: pa.Array
    erasures: Erasures
    not_before: int | None = None

    def __call__(self, copies: pa.Table) -> pa.Table:
        return standing(copies, self.withdrawn, self.erasures, self.not_before)

    def alters(self, file: DataFile) -> bool:
        """Whether it would drop a row of `file`. It reads a few narrow columns, of the row groups that could tell."""

        def read(*names: str, ranges: slots.Ranges = slots.ALL) -> Iterator[pa.Table]:
            return (rows for (rows,) in scan(([file], copy_columns(*names)), ranges=ranges))

        limit = self.not_before or 0
        may_be_expired = self.not_before is not None and (file.first_at is None or file.first_at < limit)
        return (
            (may_be_expired and any(micros_of(rows["timestamp"]).min() < limit for rows in read("timestamp")))
            or any(self.erasures.cover(rows).any() for rows in read("user", "timestamp", ranges=self.erasures.ranges))
            or (bool(self.withdrawn) and any(map(self._has_withdrawn, read("delivery"))))
        )

    def _has_withdrawn(self, copies: pa.Table) -> bool:
        return bool(pc.any(pc.is_in(copies["delivery"], self.withdrawn)).as_py())


def in_timeline_order(copies: pa.Table) -> pa.Table:
    return copies.take(np.lexsort([micros_of(copies["timestamp"]), np.asarray(copies["slot"])]))

"""`timelines`: the rows of `events` in buckets of users, with the part of the ledger that has been merged."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.errors import JobError
from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.erasures import Erasures, ErasuresTable, StoredErasures
from longhist.jobs.warehouse.events import COPY_SCHEMA, copy_columns, ledger_of
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA, StoredLedger
from longhist.jobs.warehouse.newest import newest_copies
from longhist.jobs.warehouse.parquet import Chunk, DataFile, read_each, rewrite, scan
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import NEVER, Timelines, micros_of
from longhist.model.inputs.resolution import RESOLVED_COLUMNS, resolve

LargeSlots = Literal["newest", "whole", "skip"]
"""What is read of a slot that outgrows a chunk. Only "whole" takes memory that grows with it."""


@dataclass(frozen=True)
class PinnedTimelines:
    """One version of the table. Later merges do not change what it reads."""

    version: int
    files: list[DataFile]
    ledger: StoredLedger
    stored_erasures: StoredErasures
    ads_surfaces: Collection[str]
    ranges: slots.Ranges = slots.ALL

    @cached_property
    def erasures(self) -> Erasures:
        return self.stored_erasures.load(self.ranges)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def within(self, ranges: slots.Ranges) -> "PinnedTimelines":
        """The same, for reading only the users in `ranges` and their erasures."""
        return replace(self, ranges=ranges)

    def scan(self, ranges: slots.Ranges = slots.ALL, large: LargeSlots = "newest") -> Iterator[Timelines]:
        """Each user in one chunk."""
        part = self.within(ranges)
        for (copies,) in part.copies(large=large):
            if timelines := part.resolve(copies):
                yield timelines

    def of(self, users: Sequence[str], before: int = NEVER) -> Timelines:
        """Those of `users` who have events."""
        part = self.within(slots.around(users))
        copies = pa.concat_tables([COPY_SCHEMA.empty_table(), *(rows for (rows,) in part.copies(before=before))])
        return part.resolve(copies.filter(pc.is_in(copies["user"], pa.array(users, pa.string()))))

    def copies(
        self, *beside: tuple[Sequence[DataFile], pa.Schema], large: LargeSlots = "newest", before: int = NEVER
    ) -> Iterator[Chunk]:
        """The rows as they are stored, with those of other tables `beside` them.

        The newest rows of a large slot are counted back from `before`, so they hold its histories at that cutoff.
        """

        def read_newest(slot: slots.Ranges) -> Iterator[Chunk]:
            def read() -> Iterator[pa.Table]:
                for rows in read_each(self.files, COPY_SCHEMA, slot):
                    yield self.standing(rows.filter(micros_of(rows["timestamp"]) < before))

            others = (
                pa.concat_tables([schema.empty_table(), *read_each(files, schema, slot)]) for files, schema in beside
            )
            yield [newest_copies(read), *others]

        read_large = {"newest": read_newest, "whole": None, "skip": lambda _: ()}[large]
        return scan((self.files, COPY_SCHEMA), *beside, ranges=self.ranges, read_large=read_large)

    def standing(self, copies: pa.Table) -> pa.Table:
        return standing(copies, self.ledger.withdrawn, self.erasures)

    def resolve(self, copies: pa.Table, columns: Sequence[str] = RESOLVED_COLUMNS) -> Timelines:
        timelines = resolve(self.standing(copies), self.ads_surfaces, columns)
        # By slot and id, so that how the rows arrived and were compacted leaves no trace in the order of users.
        users = pa.table({"slot": slots.of(timelines.users.to_pylist()), "user": timelines.users})
        order = np.asarray(pc.sort_indices(users, [("slot", "ascending"), ("user", "ascending")]), np.int64)
        return timelines if (np.diff(order) == 1).all() else timelines.take(order)


class TimelinesTable:
    def __init__(self, warehouse: str, erasures: ErasuresTable, ads_surfaces: Collection[str]) -> None:
        self.table = Table(f"{warehouse}/timelines", "kind", columns(COPY_SCHEMA, LEDGER_SCHEMA, partition_by="kind"))
        self._erasures, self._ads_surfaces = erasures, ads_surfaces

    def pin(self, version: int | None = None) -> PinnedTimelines:
        snapshot, erasures = self.table.snapshot(version), self._erasures.stored()
        return PinnedTimelines(
            snapshot.version, snapshot.of("event"), ledger_of(snapshot), erasures, self._ads_surfaces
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
    erasures: StoredErasures
    not_before: int | None = None

    def within(self, ranges: slots.Ranges) -> Callable[[pa.Table], pa.Table]:
        """The filter for the rows in `ranges`."""
        erasures = self.erasures.load(ranges)
        return lambda copies: standing(copies, self.withdrawn, erasures, self.not_before)

    def apply(self, file: DataFile) -> list[DataFile]:
        """A copy of `file` without the rows that no longer count, or `file` itself if they all do."""
        return rewrite(file, self.within(file.ranges)) if self._alters(file) else [file]

    def _alters(self, file: DataFile) -> bool:
        """It reads a few narrow columns, of the row groups that could tell."""

        def read(*names: str, ranges: slots.Ranges = slots.ALL) -> Iterator[pa.Table]:
            return read_each([file], copy_columns(*names), ranges)

        limit, erasures = self.not_before or 0, self.erasures.load(file.ranges)
        may_be_expired = self.not_before is not None and (file.first_at is None or file.first_at < limit)
        return (
            (may_be_expired and any(micros_of(rows["timestamp"]).min() < limit for rows in read("timestamp")))
            or any(erasures.cover(rows).any() for rows in read("user", "timestamp", ranges=erasures.ranges))
            or (bool(self.withdrawn) and any(map(self._has_withdrawn, read("delivery"))))
        )

    def _has_withdrawn(self, copies: pa.Table) -> bool:
        return bool(pc.any(pc.is_in(copies["delivery"], self.withdrawn)).as_py())


def in_timeline_order(copies: pa.Table) -> pa.Table:
    return copies.take(np.lexsort([micros_of(copies["timestamp"]), np.asarray(copies["slot"])]))

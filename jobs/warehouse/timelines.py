"""`timelines`: the rows of `events` in buckets of users, with the part of the ledger that has been merged."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.erasures import Erasures, ErasuresTable
from longhist.jobs.warehouse.events import COPY_SCHEMA, ledger_of
from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA, Ledger
from longhist.jobs.warehouse.parquet import DataFile, scan
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import Timelines, micros_of, resolve


@dataclass(frozen=True)
class PinnedTimelines:
    """One version of the table. Later merges do not change what it reads."""

    version: int
    files: list[DataFile]
    ledger: Ledger
    erasures: Erasures
    ads_surfaces: Collection[str]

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
        names = pa.schema([COPY_SCHEMA.field("slot"), COPY_SCHEMA.field("user")])
        return sum(pc.count_distinct(rows["user"]).as_py() for (rows,) in scan((self.files, names)))

    def of(self, users: Sequence[str]) -> Timelines:
        """Those of `users` who have events."""
        chunks = [copies for (copies,) in scan((self.files, COPY_SCHEMA), ranges=slots.around(users))]
        copies = pa.concat_tables([COPY_SCHEMA.empty_table(), *chunks])
        return self.resolve(copies.filter(pc.is_in(copies["user"], pa.array(users, pa.string()))))

    def resolve(self, copies: pa.Table) -> Timelines:
        timelines = resolve(standing(copies, self.ledger.withdrawn, self.erasures), self.ads_surfaces)
        # By slot and id, so that how the rows arrived and were compacted leaves no trace in the order of users.
        users = pa.table({"slot": slots.of(timelines.users.to_pylist()), "user": timelines.users})
        order = np.asarray(pc.sort_indices(users, [("slot", "ascending"), ("user", "ascending")]), np.int64)
        return timelines if (np.diff(order) == 1).all() else timelines.take(order)


class TimelinesTable:
    def __init__(self, warehouse: str, erasures: ErasuresTable, ads_surfaces: Collection[str]) -> None:
        self.table = Table(f"{warehouse}/timelines", "kind", columns(COPY_SCHEMA, LEDGER_SCHEMA, partition_by="kind"))
        self._erasures, self._ads_surfaces = erasures, ads_surfaces

    def pin(self, version: int | None = None) -> PinnedTimelines:
        snapshot = self.table.snapshot(version)
        return PinnedTimelines(
            snapshot.version, snapshot.of("event"), ledger_of(snapshot), self._erasures.load(), self._ads_surfaces
        )


def standing(copies: pa.Table, withdrawn: pa.Array, erasures: Erasures, not_before: int | None = None) -> pa.Table:
    """The rows that still count."""
    if len(withdrawn):
        copies = copies.filter(pc.invert(pc.is_in(copies["delivery"], withdrawn)))
    if not_before is not None:
        copies = copies.filter(micros_of(copies["timestamp"]) >= not_before)
    return erasures.apply(copies)


def in_timeline_order(copies: pa.Table) -> pa.Table:
    return copies.take(np.lexsort([micros_of(copies["timestamp"]), np.asarray(copies["slot"])]))

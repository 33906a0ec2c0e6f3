"""The record of every delivery: one reading of one log file, with one content and one mapping."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.model.inputs.history import HOUR, to_micros

State = Literal["refused", "landed", "replaced", "retracted"]
"""Of a delivery's entries, the one whose state is latest in this list stands, whichever was written first."""

LEDGER_SCHEMA = pa.schema({"delivery": pa.int64(), "batch": pa.string(), "state": pa.string(), "entry": pa.string()})


@dataclass(frozen=True, kw_only=True)
class Delivery:
    id: int
    state: State = "landed"
    source: str
    file: str  # relative to the config, where it lies below it
    size: int
    modified_at: int
    content: str
    mapping: str
    shape: dict[str, Any]  # the columns that the mapping could use
    read_at: int
    accepted: int = 0
    duplicates: int = 0
    filtered: int = 0
    rejected: int = 0
    first_event_at: int | None = None
    last_event_at: int | None = None
    hours: list[tuple[int, int]] = field(default_factory=list)  # hours since 1970, and the rows stored in each
    backfilled_at: int | None = None  # when a backfill brought it in or withdrew it

    @property
    def rows(self) -> int:
        return self.accepted + self.duplicates + self.filtered + self.rejected

    def hour_at(self, share: float) -> int:
        """The hour by which this share of its rows had happened."""
        hours, rows = np.array(self.hours).T
        return int(hours[np.searchsorted(np.cumsum(rows), share * rows.sum())])

    def holds_days(self, first: date, last: date, margin: timedelta) -> bool:
        start, end = (to_micros(datetime.combine(day, time.min, UTC)) // HOUR for day in (first, last))
        slack = margin // timedelta(hours=1)
        return any(start - slack <= hour < end + 24 + slack for hour, _ in self.hours)


@dataclass(frozen=True)
class Ledger:
    rows: pa.Table

    @staticmethod
    def rows_for(deliveries: Iterable[Delivery], batch: str) -> pa.Table:
        rows = [
            {"delivery": delivery.id, "batch": batch, "state": delivery.state, "entry": json.dumps(asdict(delivery))}
            for delivery in deliveries
        ]
        return pa.Table.from_pylist(rows, LEDGER_SCHEMA)

    @cached_property
    def deliveries(self) -> dict[int, Delivery]:
        """Each delivery as it stands now, in the order they were read."""
        entries = (Delivery(**json.loads(entry)) for entry in self.rows["entry"].to_pylist())
        ranked = sorted(entries, key=lambda entry: (get_args(State).index(entry.state), entry.read_at))
        standing = {entry.id: entry for entry in ranked}
        return {entry.id: entry for entry in sorted(standing.values(), key=lambda entry: entry.read_at)}

    def __iter__(self) -> Iterator[Delivery]:
        return iter(self.deliveries.values())

    @property
    def landed(self) -> list[Delivery]:
        return [delivery for delivery in self if delivery.state == "landed"]

    @cached_property
    def withdrawn(self) -> pa.Array:
        """The deliveries whose rows no longer count."""
        return pc.unique(self.rows.filter(pc.field("state").isin(["replaced", "retracted"]))["delivery"])

    @cached_property
    def backfilled_at(self) -> dict[int, int]:
        """For each delivery that a backfill brought in or withdrew. Only those entries are parsed."""
        touched = self.rows.filter(pc.invert(pc.match_substring(self.rows["entry"], '"backfilled_at": null')))
        return {delivery.id: delivery.backfilled_at for delivery in Ledger(touched) if delivery.backfilled_at}

    def of_file(self, source: str, file: str) -> list[Delivery]:
        return self._by_file.get((source, file), [])

    @cached_property
    def _by_file(self) -> dict[tuple[str, str], list[Delivery]]:
        by_file = defaultdict(list)
        for delivery in self:
            by_file[delivery.source, delivery.file].append(delivery)
        return by_file

"""The record of every delivery: one reading of one log file, with one content and one mapping."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.warehouse.parquet import DataFile, read_all
from longhist.model.inputs.history import HOUR, to_micros

State = Literal["refused", "landed", "replaced", "retracted"]
"""Of a delivery's entries, the one whose state is latest in this list stands, whichever was written first."""

LEDGER_SCHEMA = pa.schema({"delivery": pa.int64(), "batch": pa.string(), "state": pa.string(), "entry": pa.string()})
INDEX_SCHEMA = LEDGER_SCHEMA.remove(LEDGER_SCHEMA.get_field_index("entry"))
BY_A_BACKFILL = ~pc.match_substring(pc.field("entry"), '"backfilled_at": null')


@dataclass(frozen=True, slots=True)
class StoredHours:
    """Most of an entry's bytes, which only a backfill looks at. They stay JSON until then."""

    text: str

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((hour, rows) for hour, rows in json.loads(self.text))

    def __len__(self) -> int:
        return self.text.count("[") - 1

    def __contains__(self, hour: object) -> bool:
        return any(hour == each for each in self)


@dataclass(frozen=True, kw_only=True, slots=True)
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
    hours: Collection[tuple[int, int]] = ()  # hours since 1970, and the rows stored in each
    backfilled_at: int | None = None  # when a backfill brought it in or withdrew it

    @classmethod
    def from_entry(cls, entry: str, shapes: dict[str, dict[str, Any]]) -> "Delivery":
        """Deliveries of one shape share the one in `shapes`."""
        start, key, rest = entry.rpartition('"hours": ')
        hours, _, end = rest.rpartition("]")
        fields = json.loads(f"{start}{key}null{end}")
        fields["shape"] = shapes.setdefault(str(fields["shape"]), fields["shape"])
        return cls(**fields | {"hours": StoredHours(f"{hours}]")})

    def to_entry(self) -> str:
        return json.dumps(asdict(replace(self, hours=list(self.hours))))

    @property
    def rows(self) -> int:
        return self.accepted + self.duplicates + self.filtered + self.rejected

    def hour_at(self, share: float) -> int:
        """The hour by which this share of its rows had happened."""
        hours, rows = np.array(list(self.hours)).T
        return int(hours[np.searchsorted(np.cumsum(rows), share * rows.sum())])

    def holds_days(self, first: date, last: date, margin: timedelta) -> bool:
        start, end = (to_micros(datetime.combine(day, time.min, UTC)) // HOUR for day in (first, last))
        slack = margin // timedelta(hours=1)
        return any(start - slack <= hour < end + 24 + slack for hour, _ in self.hours)


@dataclass(frozen=True)
class Ledger:
    """Some or all of the entries, in memory."""

    rows: pa.Table

    @staticmethod
    def rows_for(deliveries: Iterable[Delivery], batch: str) -> pa.Table:
        rows = [
            {"delivery": delivery.id, "batch": batch, "state": delivery.state, "entry": delivery.to_entry()}
            for delivery in deliveries
        ]
        return pa.Table.from_pylist(rows, LEDGER_SCHEMA)

    @cached_property
    def deliveries(self) -> dict[int, Delivery]:
        """Each delivery as it stands now, in the order they were read."""
        shapes, states = dict[str, dict[str, Any]](), get_args(State)
        chunks = (chunk.to_pylist() for chunk in self.rows["entry"].chunks)
        entries = (Delivery.from_entry(entry, shapes) for chunk in chunks for entry in chunk)
        ranked = sorted(entries, key=lambda entry: (states.index(entry.state), entry.read_at))
        standing = {entry.id: entry for entry in ranked}
        return {entry.id: entry for entry in sorted(standing.values(), key=lambda entry: entry.read_at)}

    def __iter__(self) -> Iterator[Delivery]:
        return iter(self.deliveries.values())

    @property
    def landed(self) -> list[Delivery]:
        return [delivery for delivery in self if delivery.state == "landed"]

    @cached_property
    def ingested(self) -> set[int]:
        """The deliveries that `ingest` landed, and not a backfill, whatever has become of them since."""
        return set(self.rows.filter(~BY_A_BACKFILL & (pc.field("state") == "landed"))["delivery"].to_pylist())

    def of_file(self, source: str, file: str) -> list[Delivery]:
        return self._by_file.get((source, file), [])

    @cached_property
    def _by_file(self) -> dict[tuple[str, str], list[Delivery]]:
        by_file = defaultdict(list)
        for delivery in self:
            by_file[delivery.source, delivery.file].append(delivery)
        return by_file


@dataclass(frozen=True)
class StoredLedger:
    """The ledger's files. Its entries are nearly all of their bytes, and are read only on request."""

    files: Sequence[DataFile]

    @cached_property
    def index(self) -> pa.Table:
        """Every row, without its entry."""
        return read_all(self.files, INDEX_SCHEMA)

    @cached_property
    def batches(self) -> set[str]:
        return set(pc.unique(self.index["batch"]).to_pylist())

    @cached_property
    def withdrawn(self) -> pa.Array:
        """The deliveries whose rows no longer count."""
        return pc.unique(self.index.filter(pc.field("state").isin(["replaced", "retracted"]))["delivery"])

    @cached_property
    def backfilled_at(self) -> dict[int, int]:
        """For each delivery that a backfill brought in or withdrew."""
        groups = (rows for file in self.files for rows in file.row_groups(LEDGER_SCHEMA.names))
        touched = _ledger_of(rows.filter(BY_A_BACKFILL) for rows in groups)
        return {delivery.id: delivery.backfilled_at for delivery in touched if delivery.backfilled_at}

    def read(self) -> Ledger:
        return Ledger(read_all(self.files, LEDGER_SCHEMA))

    def where(self, column: Literal["batch", "delivery"], values: Iterable[object]) -> Ledger:
        """The rows that have one of `values`. It reads the entries of only the row groups that hold them."""
        wanted, found = pc.field(column).isin(pa.array(values, INDEX_SCHEMA.field(column).type)), []
        for file in self.files:
            with file.open() as source:
                for group in range(source.num_row_groups):
                    if len(source.read_row_group(group, [column]).filter(wanted)):
                        found.append(source.read_row_group(group, LEDGER_SCHEMA.names).filter(wanted))
        return _ledger_of(found)


def _ledger_of(parts: Iterable[pa.Table]) -> Ledger:
    return Ledger(pa.concat_tables([LEDGER_SCHEMA.empty_table(), *parts]))

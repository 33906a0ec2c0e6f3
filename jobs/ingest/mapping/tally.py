"""What became of each delivery's rows. Executors count them, and only the totals reach the driver."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import IntEnum, auto

import numpy as np
import pyarrow as pa

from longhist.jobs.warehouse.parquet import DataFile

# Added up, these grow with files and hours, never with events, users or partitions.
FACTS = pa.schema(
    {"fact": pa.string(), "delivery": pa.int64(), "hour": pa.int64(), "sign": pa.int32(), "note": pa.string()}
    | {"count": pa.int64(), "first": pa.int64(), "last": pa.int64(), "example": pa.string()}
)
FACT_TOTALS = {"count": "sum", "first": "min", "last": "max", "example": "min"}
FACT_KEYS = [name for name in FACTS.names if name not in FACT_TOTALS]


class Sign(IntEnum):
    """Kinds of row that tell whether an unmapped `impression_id` or `event_id` is what its name says."""

    UNCLICKED_CLICK = auto()  # a click whose `clicked` is false
    CLICK_WITH_ITEM = auto()
    NUMBER_AS_ID = auto()  # an event_id that is a small number
    WORD_AS_ID = auto()
    OTHER_ID = auto()


@dataclass
class Tally:
    """Of one delivery."""

    read: int = 0
    valid: int = 0
    accepted: int = 0
    hours: dict[int, int] = field(default_factory=dict)  # the rows stored in each
    times: list[int] = field(default_factory=list)  # the first and last of each hour
    reasons: list[tuple[int, str, str]] = field(default_factory=list)  # count, reason, example
    signs: Counter[int] = field(default_factory=Counter)
    clashes: Counter[int] = field(default_factory=Counter)  # by sign: "copies" with another time and another item
    cause: str | None = None  # why reading broke off

    @property
    def rows(self) -> int:
        return max(self.read, self.valid + self.rejected)  # a table may grow between its count and its rows

    @property
    def rejected(self) -> int:
        return sum(count for count, _, _ in self.reasons)


class Facts:
    """One task's counts."""

    def __init__(self) -> None:
        self._parts = [FACTS.empty_table()]

    def count(self, fact: str, rows: pa.Table, **columns: object) -> None:
        """By delivery, and by those of `columns` that are keys. Each row counts once, unless `count` is given."""
        if len(rows):
            totals = _add_up(pa.table({"delivery": rows["delivery"], "count": np.ones(len(rows), np.int64)} | columns))
            self._parts.append(totals.append_column("fact", pa.repeat(fact, len(totals))))
        if sum(map(len, self._parts[1:])) > 4 * len(self._parts[0]):
            self._parts = [self.totals()]

    def add_files(self, files: Iterable[DataFile]) -> None:
        notes = [{"fact": "file", "note": json.dumps(asdict(file))} for file in files]
        self._parts.append(pa.Table.from_pylist(notes, FACTS))

    def totals(self) -> pa.Table:
        return _add_up(pa.concat_tables(self._parts, promote_options="default")).select(FACTS.names)


def results(facts: pa.Table) -> tuple[list[DataFile], dict[int, Tally]]:
    """From all tasks' facts, added up by `FACT_KEYS`."""
    files: list[DataFile] = []
    tallies: dict[int, Tally] = defaultdict(Tally)
    for fact in (fact for batch in facts.to_batches(1 << 14) for fact in batch.to_pylist()):
        tally = tallies[fact["delivery"]]
        match fact["fact"]:
            case "file":
                files.append(DataFile(**json.loads(fact["note"])))
            case "read":
                tally.read, tally.cause = tally.read + fact["count"], tally.cause or fact["note"]
            case "rejected":
                tally.reasons.append((fact["count"], fact["note"], fact["example"] or ""))
            case "valid":
                tally.valid += fact["count"]
                tally.signs[fact["sign"]] = fact["count"]
            case "clash":
                tally.clashes[fact["sign"]] = fact["count"]
            case "accepted":
                tally.accepted = fact["count"]
            case "stored":
                tally.hours[fact["hour"]] = fact["count"]
                tally.times += [fact["first"], fact["last"]]
    return files, tallies


def _add_up(facts: pa.Table) -> pa.Table:
    keys = [name for name in facts.column_names if name in FACT_KEYS]
    totals = {name: function for name, function in FACT_TOTALS.items() if name in facts.column_names}
    return facts.group_by(keys, use_threads=False).aggregate(list(totals.items())).rename_columns([*keys, *totals])

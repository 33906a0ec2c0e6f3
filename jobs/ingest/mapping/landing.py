"""What an executor does with its share of the rows: drop repeats, write the rest, and count them all."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.ingest.logs.log_file import REASON, ROWS, VALUE
from longhist.jobs.warehouse.erasures import Erasures
from longhist.jobs.warehouse.parquet import DataFile, FileWriter, Folder
from longhist.model.inputs.history import HOUR, earliest_copies, micros_of

ORDER = "__order"
"""Rows come sorted by this. It rises with the slot, and copies of one event share it."""
IS_EXTRA = "__is_extra"
"""Whether `explode` made the row, beyond the one that the reader counted."""
SIGN = "__sign"


class Sign(StrEnum):
    """Kinds of row that tell whether an unmapped `impression_id` or `event_id` is what its name says."""

    UNCLICKED_CLICK = "a click whose clicked is false"
    CLICK_WITH_ITEM = "a click that has an item"
    NUMBER_AS_ID = "an event_id that is a small number"
    WORD_AS_ID = "an event_id that is a word"
    OTHER_ID = "another event_id"


# Counts and file names: all that goes back to the driver. It grows with files and hours, never with events or users.
FACTS = pa.schema(
    {"fact": pa.string(), "delivery": pa.int64(), "hour": pa.int64(), "note": pa.string()}
    | {"count": pa.int64(), "first": pa.int64(), "last": pa.int64(), "example": pa.string()}
)
FACT_KEYS = FACTS.names[:4]
FACT_TOTALS = {"count": "sum", "first": "min", "last": "max", "example": "min"}


@dataclass
class Tally:
    """What became of one delivery's rows."""

    read: int = 0
    valid: int = 0
    accepted: int = 0
    hours: dict[int, int] = field(default_factory=dict)  # the rows stored in each
    times: list[int] = field(default_factory=list)  # the first and last of each hour
    reasons: list[tuple[int, str, str]] = field(default_factory=list)  # count, reason, example
    signs: Counter[str] = field(default_factory=Counter)
    clashes: Counter[str] = field(default_factory=Counter)  # by sign: "copies" with another time and another item
    cause: str | None = None  # why reading broke off

    @property
    def rows(self) -> int:
        return max(self.read, self.valid + self.rejected)  # a table may grow between its count and its rows

    @property
    def rejected(self) -> int:
        return sum(count for count, _, _ in self.reasons)


@dataclass(frozen=True)
class Landing:
    events: Folder
    rejects: Folder
    erasures: Erasures
    file_names: Mapping[int, str]

    def write(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        events, rejects = FileWriter(self.events), FileWriter(self.rejects)
        facts = [FACTS.empty_table()]
        for rows in _whole_runs(batches):
            ends, rows = _split(rows, ROWS)
            facts.append(_facts("read", ends, count=ends[ROWS], note=ends[REASON]))
            facts.append(_facts("read", rows.select(["delivery"]).filter(rows[IS_EXTRA])))

            bad, rows = _split(rows, REASON)
            bad, rows = self.erasures.apply(bad, time=None), self.erasures.apply(rows)
            facts.append(_facts("rejected", bad, note=bad[REASON], example=bad[VALUE]))
            names = pa.array(map(self.file_names.get, bad["delivery"].to_pylist()), pa.string())
            rejects.add(bad.rename_columns({REASON: "reason", VALUE: "value"}).append_column("file", names))

            facts.append(_facts("valid", rows, note=rows[SIGN]))
            facts.append(_clashes(rows))
            rows = earliest_copies(rows, within="delivery")
            times = micros_of(rows["timestamp"])
            # A copy that another file also holds is no new event, but is stored: that file may be withdrawn.
            facts.append(_facts("accepted", earliest_copies(rows)))
            facts.append(_facts("stored", rows, hour=times // HOUR, first=times, last=times))
            events.add(rows)
            facts = [_add_up(pa.concat_tables(facts))]

        files = [{"fact": "file", "note": json.dumps(asdict(file))} for file in [*events.close(), *rejects.close()]]
        yield from pa.concat_tables([*facts, pa.Table.from_pylist(files, FACTS)]).to_batches()


def results(facts: pa.Table) -> tuple[list[DataFile], dict[int, Tally]]:
    """From facts that have been added up by `FACT_KEYS`."""
    files: list[DataFile] = []
    tallies: dict[int, Tally] = defaultdict(Tally)
    for fact in facts.to_pylist():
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
                tally.signs[fact["note"]] = fact["count"]
            case "clash":
                tally.clashes[fact["note"]] = fact["count"]
            case "accepted":
                tally.accepted = fact["count"]
            case "stored":
                tally.hours[fact["hour"]] = fact["count"]
                tally.times += [fact["first"], fact["last"]]
    return files, tallies


def _clashes(rows: pa.Table) -> pa.Table:
    keys = np.asarray(rows["key"])
    if rows[SIGN].null_count == len(rows) or len(np.unique(keys)) == len(keys):
        return FACTS.empty_table()
    item = pc.coalesce(rows["item_id"], rows["text"], rows["query"])
    copies = rows.select(["key", SIGN, "delivery", "timestamp"]).append_column("item", item)
    counts = [("delivery", "min"), ("timestamp", "count_distinct"), ("item", "count_distinct")]
    events = copies.group_by(["key", SIGN], use_threads=False).aggregate(counts)
    others = np.minimum(events["timestamp_count_distinct"], events["item_count_distinct"]) - 1
    events = events.rename_columns({"delivery_min": "delivery"}).filter(others > 0)
    return _facts("clash", events, count=others[others > 0], note=events[SIGN])


def _facts(fact: str, rows: pa.Table, **columns: object) -> pa.Table:
    given = {"fact": pa.repeat(fact, len(rows)), "delivery": rows["delivery"], "count": np.ones(len(rows), np.int64)}
    given |= columns
    return pa.table([given.get(column.name, pa.nulls(len(rows), column.type)) for column in FACTS], schema=FACTS)


def _add_up(facts: pa.Table) -> pa.Table:
    return facts.group_by(FACT_KEYS, use_threads=False).aggregate(list(FACT_TOTALS.items())).rename_columns(FACTS.names)


def _split(rows: pa.Table, column: str) -> tuple[pa.Table, pa.Table]:
    """The rows that have `column`, and those that do not."""
    if rows[column].null_count == len(rows):
        return rows[:0], rows
    return rows.filter(pc.is_valid(rows[column])), rows.filter(pc.is_null(rows[column]))


def _whole_runs(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """The same rows, cut only where `ORDER` changes."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        order = np.asarray(batch[ORDER])
        cut = int(np.searchsorted(order, order[-1])) if len(order) else 0
        if cut:
            yield pa.Table.from_batches([*held, batch[:cut]])
            held = []
        held.append(batch[cut:])
    if held:
        yield pa.Table.from_batches(held)

"""What an executor does with its share of the rows: drop repeats, write the rest, and count them all."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.ingest.logs.layout import REASON, ROWS, VALUE
from longhist.jobs.warehouse.erasures import Erasures
from longhist.jobs.warehouse.parquet import DataFile, FileWriter, Folder
from longhist.model.inputs.history import HOUR, earliest_copies, micros_of

ORDER = "__order"
"""Rows come sorted by this. It rises with the slot, and copies of one event share it."""

# All that goes back to the driver. It grows with files and hours, never with events or users.
FACTS = pa.schema(
    {"fact": pa.string(), "delivery": pa.int64(), "hour": pa.int64(), "note": pa.string()}
    | {"count": pa.int64(), "first": pa.int64(), "last": pa.int64(), "example": pa.string()}
)


@dataclass
class Tally:
    """What became of one delivery's rows."""

    rows: int = 0
    valid: int = 0
    accepted: int = 0
    hours: dict[int, int] = field(default_factory=dict)  # the rows stored in each
    times: list[int] = field(default_factory=list)  # the first and last of each hour
    reasons: list[tuple[int, str, str]] = field(default_factory=list)  # count, reason, example
    cause: str | None = None  # why reading broke off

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

            bad, rows = _split(rows, REASON)
            bad, rows = self.erasures.apply(bad, time=None), self.erasures.apply(rows)
            facts.append(_facts("rejected", bad, note=bad[REASON], example=bad[VALUE]))
            names = pa.array(map(self.file_names.get, bad["delivery"].to_pylist()), pa.string())
            rejects.add(bad.rename_columns({REASON: "reason", VALUE: "value"}).append_column("file", names))

            facts.append(_facts("valid", rows))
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
    files: list[DataFile] = []
    tallies: dict[int, Tally] = defaultdict(Tally)
    for fact in _add_up(facts).to_pylist():
        tally = tallies[fact["delivery"]]
        match fact["fact"]:
            case "file":
                files.append(DataFile(**json.loads(fact["note"])))
            case "read":
                tally.rows, tally.cause = fact["count"], fact["note"]
            case "rejected":
                tally.reasons.append((fact["count"], fact["note"], fact["example"] or ""))
            case "valid":
                tally.valid = fact["count"]
            case "accepted":
                tally.accepted = fact["count"]
            case "stored":
                tally.hours[fact["hour"]] = fact["count"]
                tally.times += [fact["first"], fact["last"]]
    return files, tallies


def _facts(fact: str, rows: pa.Table, **columns: object) -> pa.Table:
    given = {"fact": pa.repeat(fact, len(rows)), "delivery": rows["delivery"], "count": np.ones(len(rows), np.int64)}
    given |= columns
    return pa.table([given.get(column.name, pa.nulls(len(rows), column.type)) for column in FACTS], schema=FACTS)


def _add_up(facts: pa.Table) -> pa.Table:
    sums = [("count", "sum"), ("first", "min"), ("last", "max"), ("example", "min")]
    return facts.group_by(FACTS.names[:4], use_threads=False).aggregate(sums).rename_columns(FACTS.names)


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

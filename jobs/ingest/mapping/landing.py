"""What an executor does with its share of the rows: drop repeats, write the rest, and count them all."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.ingest.logs.batches import evenly_sized
from longhist.jobs.ingest.logs.log_file import REASON, ROWS, VALUE
from longhist.jobs.ingest.mapping.tally import Facts
from longhist.jobs.warehouse.erasures import StoredErasures
from longhist.jobs.warehouse.parquet import FileWriter, Folder
from longhist.model.inputs.history import HOUR, micros_of
from longhist.model.inputs.resolution import earliest_copies

ORDER = "__order"
"""Rows come sorted by this. It rises with the slot, and copies of one event share it."""
IS_EXTRA = "__is_extra"
"""Whether `explode` made the row, beyond the one that the reader counted."""
SIGN = "__sign"


@dataclass(frozen=True)
class Landing:
    events: Folder
    rejects: Folder
    erasures: StoredErasures
    file_names: Mapping[int, str]

    def write(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Writes a file of events and one of rejects, and gives the facts about them."""
        events, rejects, facts = FileWriter(self.events), FileWriter(self.rejects), Facts()
        valid = (self._valid_rows(rows, rejects, facts) for rows in evenly_sized(batches))
        for rows in _without_repeats(valid, facts):
            # A copy that another file also holds is no new event, but is stored: that file may be withdrawn.
            deciding = rows.select(["user", "key", "content", "timestamp", "clicked_at", "delivery"])
            facts.count("accepted", earliest_copies(deciding))
            times = micros_of(rows["timestamp"])
            facts.count("stored", rows, hour=times // HOUR, first=times, last=times)
            events.add(rows)
        facts.add_files([*events.close(), *rejects.close()])
        yield from facts.totals().to_batches()

    def _valid_rows(self, rows: pa.Table, rejects: FileWriter, facts: Facts) -> pa.Table:
        """Without the padding, the reader's counts, the rejects and forgotten users' rows."""
        erasures = self.erasures.load([(rows["slot"][0].as_py(), rows["slot"][-1].as_py() + 1)])
        if rows["delivery"].null_count:
            rows = rows.filter(rows["delivery"].is_valid())
        ends, rows = _split(rows, ROWS)
        facts.count("read", ends, count=ends[ROWS], note=ends[REASON])
        facts.count("read", rows.select(["delivery"]).filter(rows[IS_EXTRA]))

        bad, rows = _split(rows, REASON)
        bad, rows = erasures.apply(bad, time=None), erasures.apply(rows)
        facts.count("rejected", bad, note=bad[REASON], example=bad[VALUE])
        names = pa.array(map(self.file_names.get, bad["delivery"].to_pylist()), pa.string())
        rejects.add(bad.rename_columns({REASON: "reason", VALUE: "value"}).append_column("file", names))

        facts.count("valid", rows, sign=rows[SIGN])
        return rows


def _without_repeats(chunks: Iterable[pa.Table], facts: Facts) -> Iterator[pa.Table]:
    """Each delivery's earliest copy of each event. Those of one event come in one table.

    A chunk's last event may go on in the next, so its earliest copies wait. No more do, however often it is repeated.
    """
    waiting = list[pa.Table]()
    for chunk in filter(len, chunks):
        rows = pa.concat_tables([*waiting, chunk])
        _count_clashes(rows, facts)
        rows = earliest_copies(rows, within="delivery")
        order = np.asarray(rows[ORDER])
        last_event = np.flatnonzero(order == order[-1])
        waiting = [rows[last_event[0] :].take(last_event - last_event[0])]  # a slice would keep the chunk in memory
        yield rows[: last_event[0]]
    yield from waiting


def _count_clashes(rows: pa.Table, facts: Facts) -> None:
    repeats = np.diff(rows[ORDER]) == 0
    if rows[SIGN].null_count == len(rows) or not repeats.any():
        return
    rows = rows.filter(np.r_[repeats, False] | np.r_[False, repeats])
    copies = rows.append_column("item", pc.coalesce(rows["item_id"], rows["text"], rows["query"]))
    counts = [("delivery", "min"), ("timestamp", "count_distinct"), ("item", "count_distinct")]
    events = copies.group_by(["key", SIGN], use_threads=False).aggregate(counts)
    others = np.minimum(events["timestamp_count_distinct"], events["item_count_distinct"]) - 1
    events = events.rename_columns({"delivery_min": "delivery"}).filter(others > 0)
    facts.count("clash", events, count=others[others > 0], sign=events[SIGN])


def _split(rows: pa.Table, column: str) -> tuple[pa.Table, pa.Table]:
    """The rows that have `column`, and those that do not."""
    if rows[column].null_count == len(rows):
        return rows[:0], rows
    return rows.filter(pc.is_valid(rows[column])), rows.filter(pc.is_null(rows[column]))

"""The newest rows of a slot that is too large to hold, such as a bot's. They hold all that an encoder reads."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.jobs.warehouse.parquet import CHUNK_BYTES
from longhist.model.inputs.hashing import MAX_CHARACTERS
from longhist.model.inputs.history import Timelines
from longhist.model.inputs.resolution import earliest_copies

KEPT_ROWS = 1 << 15
"""Of each user's events, and as many of their clicks that were logged apart. An encoder reads at most 8,192 events."""


def newest_copies(read: Callable[[], Iterable[pa.Table]]) -> pa.Table:
    """`read` gives the slot's rows a piece at a time. A first pass chooses events, and a second finds all their copies.

    The second is needed because an event stands at its earliest copy, which the first may have dropped by then.
    """
    chosen = kept = COPY_SCHEMA.empty_table()
    for rows in _joined(read()):
        rows = earliest_copies(pa.concat_tables([chosen, rows]))
        is_click = pc.field("impression_id").is_valid()
        chosen = pa.concat_tables([_newest(rows.filter(is_click)), _newest(rows.filter(~is_click))])
    keys = chosen["key"].combine_chunks()
    for copies in _joined(rows.filter(pc.is_in(rows["key"], keys)) for rows in read()):
        kept = earliest_copies(pa.concat_tables([kept, copies]))
    return kept


def _joined(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Clipped, and in larger pieces, since each costs a pass over all that is kept."""
    held, rows, size = [], 0, 0
    for piece in map(_clipped, filter(len, pieces)):
        held.append(piece)
        rows, size = rows + len(piece), size + piece.nbytes
        if rows >= KEPT_ROWS or size >= CHUNK_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _newest(rows: pa.Table) -> pa.Table:
    if len(rows) <= KEPT_ROWS:
        return rows
    timelines = Timelines.from_events(rows)
    return timelines.events.filter(timelines.offsets[1:][timelines.owner] - np.arange(len(rows)) <= KEPT_ROWS)


def _clipped(rows: pa.Table) -> pa.Table:
    """To the text that a model reads."""
    for name in ("query", "text"):
        rows = rows.set_column(
            rows.column_names.index(name), name, pc.utf8_slice_codeunits(rows[name], 0, MAX_CHARACTERS)
        )
    return rows

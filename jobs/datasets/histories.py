"""`histories`: every user's resolved events, with no repeats, withdrawn rows or forgotten users, and clicks joined."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from longhist.jobs.datasets.files import write_parquet
from longhist.jobs.warehouse import Warehouse, slots
from longhist.model.inputs.history import EVENT_SCHEMA, Timelines, to_micros

SCHEMA = pa.schema([*EVENT_SCHEMA, ("puid", pa.string()), ("uniq_id", pa.string()), ("clicked", pa.bool_())])


@dataclass(frozen=True)
class HistoriesReport:
    events: int
    out: str


def histories(warehouse: Warehouse, cutoff: datetime | None, out: str) -> HistoriesReport:
    chunks = (chunk.before(to_micros(cutoff)) if cutoff else chunk for chunk in scan_with_progress(warehouse))
    return HistoriesReport(write_parquet(out, SCHEMA, (with_log_columns(chunk.events) for chunk in chunks)), out)


def scan_with_progress(warehouse: Warehouse, shard: tuple[int, int] = (0, 1)) -> Iterator[Timelines]:
    pinned, (index, count) = warehouse.timelines.pin(), shard
    with tqdm(total=pinned.rows // count, unit=" events", unit_scale=True, disable=None) as bar:
        for chunk in pinned.scan(slots.split(count)[index], large="whole"):
            yield chunk
            bar.update(len(chunk.events))


def with_log_columns(events: pa.Table) -> pa.Table:
    """In `SCHEMA`: the event columns, and the ids and label as a log has them."""
    ids, has_account = pc.utf8_slice_codeunits(events["user"], len("puid:")), pc.starts_with(events["user"], "puid:")
    more = [pc.if_else(has_account, ids, None), pc.if_else(has_account, None, ids), pc.is_valid(events["clicked_at"])]
    return pa.table([*events.select(EVENT_SCHEMA.names).columns, *more], schema=SCHEMA)

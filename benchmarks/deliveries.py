"""Made-up events, written straight to the `events` table as `ingest` would leave them, so that no Spark is needed."""

import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.jobs.warehouse.ledger import Delivery
from longhist.model.inputs.history import HOUR, TIME

DAY = 24 * HOUR
ITEMS = pa.array([f"item-{number}" for number in range(50_000)])
TITLES = pa.array([f"title of item {number}" for number in range(50_000)])
BYTES_AT_ONCE = 20_000_000
EVENT_BYTES = 200


def configure(folder: Path, url: str, more: str = "") -> Path:
    file = folder / "longhist.toml"
    file.write_text(f'[redis]\nurl = "{url}"\n[surfaces]\nfeed = "ads"\n[model]\nsize = "tiny"\n{more}')
    return file


def deliver(
    warehouse: Warehouse,
    users: list[str],
    events: int,
    start: int,
    end: int,
    clicked: float,
    *,
    padding: int = 0,
    **entry: object,
) -> None:
    """So many events for each user, between two times. Texts are padded to `padding`; `entry` is for the ledger."""
    rng, batch = np.random.default_rng(start), uuid.uuid4().hex[:16]
    delivery, users = int(rng.integers(2**62)), [users[index] for index in np.argsort(slots.of(users))]

    def rows(first: int) -> pa.Table:
        owner = np.arange(first, min(first + at_once, len(users) * events)) // events
        times, items = (
            rng.integers(start // 1000, end // 1000, len(owner)) * 1000,
            rng.zipf(1.2, len(owner)) % len(ITEMS),
        )
        columns = {
            "slot": slot[owner],
            "user": names.take(owner),
            "timestamp": times,
            "surface": pa.repeat("feed", len(owner)),
            "item_id": ITEMS.take(items),
            "text": pc.ascii_rpad(TITLES.take(items), padding),
            "clicked_at": pa.array(times, TIME, mask=rng.random(len(owner)) >= clicked),
            "key": rng.integers(2**62, size=len(owner)),
            "content": rng.integers(2**62, size=len(owner)),
            "delivery": np.full(len(owner), delivery),
        }
        filled = [columns.get(field.name, pa.nulls(len(owner), field.type)) for field in COPY_SCHEMA]
        return pa.table(filled, COPY_SCHEMA)

    slot, names, at_once = slots.of(users), pa.array(users), BYTES_AT_ONCE // (EVENT_BYTES + padding)
    chunks = map(rows, range(0, len(users) * events, at_once))
    files = warehouse.events.table.folder("event", COPY_SCHEMA, batch).write(chunks)
    origin = {"source": "log", "file": batch, "size": 0, "modified_at": 0, "content": batch, "mapping": "", "shape": {}}
    warehouse.events.append(batch, files, [Delivery(**origin | {"id": delivery, "read_at": end} | entry)])

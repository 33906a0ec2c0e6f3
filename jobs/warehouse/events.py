"""`events`: every row as it was delivered, the rejects and the ledger. They share a table to share a commit."""

from collections.abc import Sequence

import pyarrow as pa

from longhist.jobs.warehouse.ledger import LEDGER_SCHEMA, Delivery, Ledger, StoredLedger
from longhist.jobs.warehouse.parquet import DataFile
from longhist.jobs.warehouse.table import Snapshot, Table, columns
from longhist.model.inputs.history import EVENT_SCHEMA

COPY_SCHEMA = pa.schema(
    [
        ("slot", pa.int64()),
        *EVENT_SCHEMA,
        ("impression_id", pa.string()),
        ("key", pa.int64()),
        ("content", pa.int64()),
        ("delivery", pa.int64()),
    ]
)
REJECT_SCHEMA = pa.schema(
    {
        "slot": pa.int64(),
        "user": pa.string(),
        "delivery": pa.int64(),
        "file": pa.string(),
        "reason": pa.string(),
        "value": pa.string(),
    }
)


class EventsTable:
    def __init__(self, warehouse: str) -> None:
        schema = columns(COPY_SCHEMA, REJECT_SCHEMA, LEDGER_SCHEMA, partition_by="kind")
        self.table = Table(f"{warehouse}/events", "kind", schema)

    def ledger(self) -> Ledger:
        return ledger_of(self.table.snapshot()).read()

    def append(self, batch: str, files: Sequence[DataFile], deliveries: Sequence[Delivery]) -> None:
        """`files` are labelled with `batch`, which is how `merge` finds them."""
        if deliveries:
            entries = self.table.folder("ledger", LEDGER_SCHEMA).write([Ledger.rows_for(deliveries, batch)])
            self.table.commit([*files, *entries])


def copy_columns(*names: str) -> pa.Schema:
    """For a scan of only these columns, and the slot."""
    return pa.schema(map(COPY_SCHEMA.field, ("slot", *names)))


def ledger_of(snapshot: Snapshot) -> StoredLedger:
    return StoredLedger(snapshot.of("ledger"))

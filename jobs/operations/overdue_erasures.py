"""Whether forgotten users' rows are still on disk after the day that `forget` promised."""

from collections.abc import Iterator
from datetime import datetime

import pyarrow as pa

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.operations.forget import purge_time
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import DataFile, read_each
from longhist.jobs.warehouse.table import Table
from longhist.model.inputs.history import TIME


def count_overdue_erasures(config: Config, warehouse: Warehouse, now: datetime) -> int:
    """Files are read only for erasures that upkeep has not recorded as done, which is none when all is well."""
    erasures = warehouse.erasures.stored().between(warehouse.purges.bytes_gone_until(), now - purge_time(config))
    if not len(erasures.requests):
        return 0
    users = set()
    for file, time in _files_with_users(warehouse):
        columns = pa.schema({"slot": pa.int64(), "user": pa.string(), time: TIME})
        try:
            for rows in read_each([file], columns, erasures.ranges):
                users.update(rows["user"].filter(erasures.cover(rows, time)).to_pylist())
        except JobError:  # still being written, or deleted since it was listed
            continue
    return len(users)


def _files_with_users(warehouse: Warehouse) -> Iterator[tuple[DataFile, str]]:
    """Every file on disk, whether or not its table still lists it, and the column that holds its rows' time."""
    for table in (warehouse.events.table, warehouse.timelines.table):
        yield from ((file, "timestamp") for file in _on_disk(table, "kind=event"))
    for folder in storage.listing(warehouse.vectors.table.uri):
        if folder.base_name.startswith("model_version="):
            yield from ((file, "cutoff") for file in _on_disk(warehouse.vectors.table, folder.base_name))


def _on_disk(table: Table, folder: str) -> Iterator[DataFile]:
    for info in storage.listing(f"{table.uri}/{folder}"):
        if info.extension == "parquet":
            yield DataFile(table.uri, f"{folder}/{info.base_name}", info.size, 0, 0, slots.SLOTS - 1)

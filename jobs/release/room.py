"""Whether Redis has the memory for one more version's vectors."""

from datetime import UTC, datetime

import pyarrow.compute as pc

from longhist.featurestore import Record, StoreWriter, bytes_per_record, digest
from longhist.jobs.config import Config
from longhist.jobs.refresh.seed import bytes_needed
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.events import copy_columns
from longhist.jobs.warehouse.parquet import read_each
from longhist.model.manifest import Manifest

SAMPLED_ROWS = 2_000_000
USERS_LOOKED_UP = 5_000


def lack_of_room(
    config: Config, warehouse: Warehouse, writer: StoreWriter, manifest: Manifest, cutoff: datetime | None
) -> str | None:
    """What is short, in words. Vectors that a killed promote has already written need no more room."""
    if (free := writer.memory().free) is None:
        return None
    sample, total = _users_with_a_vector(config, warehouse, cutoff or datetime.now(UTC) - manifest.lag)
    records = writer.records(manifest.model_version, list(map(digest, sample[:USERS_LOOKED_UP])))
    missing = round(total * sum(not isinstance(record, Record) for record in records) / max(len(records), 1))
    needed = missing * bytes_per_record(manifest.width) + bytes_needed(config, warehouse, writer, [manifest])
    if needed <= free:
        return None
    events = " with recent events" if config.redis.recent_events else ""
    return (
        f"Redis has {free / 1e6:,.1f} MB free, and {missing:,} vectors of {manifest.model_version}{events} need "
        f"{needed / 1e6:,.1f} MB. Retire a version that is no longer read, or give Redis more memory."
    )


def _users_with_a_vector(config: Config, warehouse: Warehouse, cutoff: datetime) -> tuple[list[str], float]:
    """A random sample of them, and their number. It errs high: withdrawn and erased rows count until upkeep."""
    pinned, timestamp = warehouse.timelines.pin(), pc.field("timestamp")
    counted = timestamp < cutoff
    if config.redis.active_within is not None:
        counted &= timestamp >= cutoff - config.redis.active_within
    parts = 1 + pinned.rows // SAMPLED_ROWS
    pieces = read_each(pinned.files, copy_columns("user", "timestamp"), [(0, slots.SLOTS // parts)])
    users = list(dict.fromkeys(user for rows in pieces for user in rows.filter(counted)["user"].unique().to_pylist()))
    return users, len(users) * parts

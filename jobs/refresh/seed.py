"""The part of `publish` that keeps each user's newest events in Redis. The lag is for vectors, and does not apply."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.featurestore import StoreWriter
from longhist.featurestore.events import pack_seed
from longhist.featurestore.seeding import Progress, Seeding
from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.refresh.seed_contents import Columns, Needs, newest_events, superseded_by
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.model.inputs.history import HOUR, Timelines, micros_of
from longhist.model.manifest import Manifest
from longhist.model.workers import one_ahead

RENEWALS_PER_EXPIRY = 4
"""Everyone is seeded again, which renews their expiry, once this part of it has passed: weekly, by default."""
SAMPLED_ROWS = 200_000
BYTES_PER_SEED_KEY, BYTES_PER_LIVE_KEY, BYTES_PER_LIVE_MEMBER = 150, 900, 120
ALLOCATOR_SLACK = 1.125


def seed_recent_events(
    config: Config,
    warehouse: Warehouse,
    writer: StoreWriter,
    shard: tuple[int, int] = (0, 1),
    *,
    only_if_missing: bool = False,
) -> int:
    """Seed those users of shard `(index, count)` whose timelines have changed. Returns their number."""
    if not config.redis.recent_events:
        if not only_if_missing and shard[0] == 0 and writer.recent.is_on():
            writer.recent.switch_off()
        return 0
    manifests = [warehouse.models.manifest(version) for version in warehouse.rollout.state().served]
    if not manifests or (only_if_missing and writer.recent.is_complete()):
        return 0
    _require_room(writer, bytes_needed(config, warehouse, writer, manifests))

    needs, ranges = Needs.of(config, warehouse, manifests), slots.split(shard[1])[shard[0]]
    seeding = writer.recent.begin(shard, needs.events, config.surfaces)
    pinned, before = warehouse.timelines.pin(), seeding.progress()
    # Withdrawn rows are in no new file, and nothing says whose seed was evicted. After either, all are read.
    losses = len(pinned.ledger.withdrawn), writer.recent.evictions()
    basis = hashlib.sha256(repr((needs, config.redis.expiry, config.surfaces, losses)).encode()).hexdigest()
    renewal_due = seeding.began_at - config.redis.expiry / RENEWALS_PER_EXPIRY / timedelta(milliseconds=1)
    if before and before.basis == basis and before.everyone_at > renewal_due:
        chunks = _merged_since(warehouse, pinned, before.timelines_version, ranges)
        progress = replace(before, timelines_version=pinned.version)
    else:
        chunks, progress = pinned.scan(ranges), Progress(pinned.version, basis, pinned.version, seeding.began_at)

    batches = (batch for chunk in chunks for batch in newest_events(chunk, needs))
    seeded = sum(_write(seeding, batch, pinned.version, needs.lag) for batch in one_ahead(batches))
    # Someone may have been forgotten while Redis was empty, or out of reach.
    erased = warehouse.erasures.load(ranges).rows.filter(
        pc.field("erased_at") > datetime.now(UTC) - config.redis.expiry
    )
    writer.recent.erase(erased["digest"].to_pylist(), micros_of(erased["erased_at"]))
    seeding.finish(progress)
    return seeded


def bytes_needed(config: Config, warehouse: Warehouse, writer: StoreWriter, manifests: Sequence[Manifest]) -> int:
    """What recent events will add to Redis, from a sample of the users: their seeds, and a day of live events."""
    if not config.redis.recent_events or writer.recent.is_on():
        return 0
    if any(source.catalog for source in config.sources.values()):
        # A version that is yet to be exported is taken to have its embeddings in its catalog. `publish` checks again.
        manifests = [m if warehouse.exports.has(m.model_version) else replace(m, text_width=0) for m in manifests]
    pinned, needs, total = warehouse.timelines.pin(), Needs.of(config, warehouse, manifests), 0
    parts = 1 + pinned.rows // SAMPLED_ROWS
    for chunk in pinned.scan(slots.split(parts)[0]):
        yesterday = int(chunk.times.max(initial=0)) - 24 * HOUR
        for columns in (columns for batch in newest_events(chunk, needs) for columns in batch.values()):
            total += len(pack_seed(columns, 0)) + BYTES_PER_SEED_KEY
            if live := [row for row, time in enumerate(columns["timestamp"]) if time > yesterday]:
                events = [{name: values[row] for name, values in columns.items() if values[row]} for row in live]
                total += BYTES_PER_LIVE_KEY + BYTES_PER_LIVE_MEMBER * len(live) + len(json.dumps(events))
    return int(total * parts * ALLOCATOR_SLACK)


def _require_room(writer: StoreWriter, needed: int) -> None:
    if needed and (free := writer.memory().free) is not None and needed > free:
        raise JobError(
            f"Redis has {free / 1e6:,.1f} MB free, and recent events need {needed / 1e6:,.1f} MB. "
            "Give Redis more memory, or set redis.active_within."
        )


def _merged_since(
    warehouse: Warehouse, pinned: PinnedTimelines, version: int, ranges: slots.Ranges
) -> Iterator[Timelines]:
    """The timelines in `ranges` that have rows in files newer than `version`."""
    known = set(warehouse.timelines.table.snapshot(version).files)
    fresh = [file for file in pinned.files if file not in known]
    for (rows,) in scan((fresh, pa.schema({"slot": pa.int64()})), ranges=ranges):
        yield from pinned.scan([(slot, slot + 1) for slot in np.unique(rows["slot"]).tolist()])


def _write(seeding: Seeding, users: Mapping[bytes, Columns], timelines_version: int, lag: timedelta) -> int:
    live = zip(users, seeding.live(list(users)), strict=True)
    superseded = {user: superseded_by(events, users[user], lag) for user, events in live if events}
    return seeding.write({user: pack_seed(columns, timelines_version) for user, columns in users.items()}, superseded)

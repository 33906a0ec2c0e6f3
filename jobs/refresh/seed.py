"""The part of `publish` that keeps each user's newest events in Redis. The lag is for vectors, and does not apply."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.featurestore import StoreWriter, digest
from longhist.featurestore.events import Event, pack_seed
from longhist.featurestore.seeding import USERS_PER_TRIP, Progress, Seeding
from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.prefetch import one_ahead
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.model.inputs.history import EVENT_SCHEMA, HOUR, TIME, Timelines, micros_of, to_micros
from longhist.model.inputs.requests import read_column
from longhist.model.manifest import Manifest

MICROSECOND = timedelta(microseconds=1)
RENEWALS_PER_EXPIRY = 4
"""Everyone is seeded again, which renews their expiry, once this part of it has passed: weekly, by default."""
SAMPLED_ROWS = 200_000
BYTES_PER_SEED_KEY, BYTES_PER_LIVE_KEY, BYTES_PER_LIVE_MEMBER = 150, 900, 120
ALLOCATOR_SLACK = 1.125

Columns = dict[str, list[Any]]


@dataclass(frozen=True)
class Needs:
    """What the served model versions, and the config, ask of a seed."""

    events: int
    embeddings: bool
    lag: timedelta
    active_within: timedelta | None

    @staticmethod
    def of(config: Config, manifests: Sequence[Manifest]) -> "Needs":
        return Needs(
            max(manifest.max_recent_events for manifest in manifests),
            any(manifest.text_width for manifest in manifests),
            max(manifest.lag for manifest in manifests),
            config.redis.active_within,
        )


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

    needs, ranges = Needs.of(config, manifests), slots.split(shard[1])[shard[0]]
    seeding = writer.recent.begin(shard, needs.events, config.surfaces)
    pinned, before = warehouse.timelines.pin(), seeding.progress()
    # Withdrawn rows are in no new file, so after a backfill everyone is read.
    basis = json.dumps([repr(needs), str(config.redis.expiry), config.surfaces, len(pinned.ledger.withdrawn)])
    renewal_due = seeding.began_at - config.redis.expiry / RENEWALS_PER_EXPIRY / timedelta(milliseconds=1)
    if before and before.basis == basis and before.everyone_at > renewal_due:
        chunks = _merged_since(warehouse, pinned, before.timelines_version, ranges)
        progress = replace(before, timelines_version=pinned.version)
    else:
        chunks, progress = pinned.scan(ranges), Progress(pinned.version, basis, pinned.version, seeding.began_at)

    batches = (batch for chunk in chunks for batch in _newest(chunk, needs))
    seeded = sum(_write(seeding, batch, pinned.version, needs.lag) for batch in one_ahead(batches))
    # Someone may have been forgotten while Redis was empty, or out of reach.
    erased = warehouse.erasures.load().rows.filter(pc.field("erased_at") > datetime.now(UTC) - config.redis.expiry)
    writer.recent.erase(erased["digest"].to_pylist(), micros_of(erased["erased_at"]))
    seeding.finish(progress)
    return seeded


def bytes_needed(config: Config, warehouse: Warehouse, writer: StoreWriter, manifests: Sequence[Manifest]) -> int:
    """What recent events will add to Redis, from a sample of the users: their seeds, and a day of live events."""
    if not config.redis.recent_events or writer.recent.is_on():
        return 0
    pinned, needs, total = warehouse.timelines.pin(), Needs.of(config, manifests), 0
    parts = 1 + pinned.rows // SAMPLED_ROWS
    for chunk in pinned.scan(slots.split(parts)[0]):
        yesterday = int(chunk.times.max(initial=0)) - 24 * HOUR
        for columns in (columns for batch in _newest(chunk, needs) for columns in batch.values()):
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


def _newest(timelines: Timelines, needs: Needs) -> Iterator[dict[bytes, Columns]]:
    """Users' digests and newest events, a round trip's worth at a time."""
    ends = timelines.offsets[1:][timelines.owner]
    kept = ends - np.arange(len(ends)) <= needs.events
    if needs.active_within is not None:
        kept &= timelines.times[ends - 1] >= to_micros(datetime.now(UTC) - needs.lag - needs.active_within)
    timelines = timelines.keep(kept)
    names = [name for name in EVENT_SCHEMA.names if name != "user" and (needs.embeddings or name != "text_embedding")]
    for first in range(0, len(timelines), USERS_PER_TRIP):
        offsets = timelines.offsets[first : first + USERS_PER_TRIP + 1]
        columns = {name: _plain(timelines.events[name][offsets[0] : offsets[-1]]) for name in names}
        users = timelines.users[first : first + USERS_PER_TRIP].to_pylist()
        yield {
            digest(user): {name: values[start:stop] for name, values in columns.items()}
            for user, (start, stop) in zip(users, pairwise((offsets - offsets[0]).tolist()), strict=True)
            if start < stop
        }


def _plain(column: pa.ChunkedArray) -> list[Any]:
    if column.null_count == len(column):
        return [None] * len(column)
    return list((column.cast(pa.int64()) if column.type == TIME else column).to_pylist())


def _write(seeding: Seeding, users: Mapping[bytes, Columns], timelines_version: int, lag: timedelta) -> int:
    live = zip(users, seeding.live(list(users)), strict=True)
    superseded = {user: _superseded(events, users[user], lag) for user, events in live if events}
    return seeding.write({user: pack_seed(columns, timelines_version) for user, columns in users.items()}, superseded)


def _superseded(live: Mapping[bytes, Event], seed: Columns, lag: timedelta) -> list[bytes]:
    """The live events that the logs have delivered, with their clicks, or have passed by more than the lag.

    From here on the logs speak for them, which is what lets a backfill correct or withdraw one.
    """
    clicked: dict[tuple[object, ...], bool] = {}
    for time, surface, event_id, item, click in zip(
        *(seed[name] for name in ("timestamp", "surface", "event_id", "item_id", "clicked_at")), strict=True
    ):
        clicked |= dict.fromkeys([(surface, event_id), (None, event_id), (time, surface, item)], click is not None)

    names = ("timestamp", "surface", "event_id", "impression_id", "item_id", "clicked", "clicked_at")
    columns = [read_column(list(live.values()), name) for name in names]
    superseded, overdue = [], seed["timestamp"][-1] - lag // MICROSECOND
    for member, time, surface, event_id, impression_id, item, *click in zip(live, *columns, strict=True):
        logged = clicked.get((surface, named) if (named := impression_id or event_id) else (time, surface, item))
        if time < overdue or logged or (logged is not None and not impression_id and not any(click)):
            superseded.append(member)
    return superseded

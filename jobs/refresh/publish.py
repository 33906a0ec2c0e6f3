"""`publish`: commit what shards have finished, and bring Redis up to `vectors`."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.featurestore import Outcome, StoreWriter, VersionUnavailableError, VersionWriter, digest
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.redis_connection import announce, connect, connect_unchecked
from longhist.jobs.refresh.cutoffs import served_versions
from longhist.jobs.refresh.seed import seed_recent_events
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.vectors import (
    VECTOR_CHUNK_ROWS,
    VECTOR_SCHEMA,
    current,
    halves_of,
    without_lapsed,
)
from longhist.model.inputs.history import Ints, micros_of
from longhist.model.workers import one_ahead

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishReport:
    written: int
    stale: int  # Redis already held something newer
    refused: int
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ShardReport(PublishReport):
    incomplete: list[str] = field(default_factory=list)  # versions that are unreadable until other shards finish


def publish(
    config: Config,
    warehouse: Warehouse,
    versions: Sequence[str] | None = None,
    ranges: slots.Ranges | None = None,
    shard: tuple[int, int] = (0, 1),
) -> PublishReport:
    """Everyone in shard I of N, or only the users in `ranges`.

    If Redis is incomplete, the second also publishes one of `redis.publish_shards` shards. So click refreshes rebuild
    Redis between them, and none takes longer than a shard does.
    """
    versions = versions or served_versions(warehouse)
    outcomes: Counter[Outcome] = Counter()
    with connect(config, warehouse) as writer:
        outcomes[Outcome.INSIDE_LAG] = warehouse.commit_staged(writer.now())
        announce(writer, warehouse)
        in_full = [version for version in versions if ranges is None or not writer.is_complete(version)]
        if ranges is not None and in_full:
            shard = writer.oldest_shard(in_full[0], config.redis.publish_shards), config.redis.publish_shards
        for version in versions:
            if shard[0] == 0:
                warehouse.compact_vectors(version)
            try:
                if version in in_full:
                    outcomes += _publish_shard(config, warehouse, writer, version, shard)
                if ranges is not None and (version not in in_full or shard[1] > 1):
                    outcomes += _send_users(config, warehouse, writer.update(version), version, ranges)
            except VersionUnavailableError:
                if version in warehouse.rollout.state().served:
                    raise
                log.info("%s was retired meanwhile", version)
        seed_recent_events(config, warehouse, writer, shard, only_if_missing=ranges is not None)
    refusals = {outcome: count for outcome, count in outcomes.items() if outcome.refused and count}
    failures = [f"{count:,} vectors were refused: {outcome.reason}." for outcome, count in refusals.items()]
    return PublishReport(outcomes[Outcome.WRITTEN], outcomes[Outcome.STALE], sum(refusals.values()), failures)


def publish_and_check(config: Config, warehouse: Warehouse, model: str | None, shard: tuple[int, int]) -> ShardReport:
    """Shards run in any order. Redis remembers which have finished, and the last one makes a version readable."""
    served = served_versions(warehouse)
    if model is not None and model not in served:
        raise UsageError(f'Model version "{model}" is not served. Served: {", ".join(served)}.')
    versions = [model] if model else served
    report = publish(config, warehouse, versions, shard=shard)
    with connect_unchecked(config, warehouse) as writer:
        served = warehouse.rollout.state().served
        incomplete = [version for version in versions if version in served and not writer.is_complete(version)]
    failures = report.failures
    if incomplete and shard[1] == 1:
        failures = [*failures, f"Redis has lost or evicted keys of {', '.join(incomplete)} since they were written."]
    return ShardReport(report.written, report.stale, report.refused, failures, incomplete)


def _publish_shard(
    config: Config, warehouse: Warehouse, writer: StoreWriter, version: str, shard: tuple[int, int]
) -> Counter[Outcome]:
    ranges = slots.split(shard[1])[shard[0]]
    with writer.begin(version, shard) as publication:
        outcomes = _send_users(config, warehouse, publication, version, ranges)
        # Read again: someone may have been forgotten meanwhile, while Redis was empty or not yet serving this version.
        erased = warehouse.erasures.load(ranges).rows.filter(pc.field("erased_at") > _expired_before(config))
        publication.erase(erased["digest"].to_pylist(), micros_of(erased["erased_at"]))
        publication.complete()
    return outcomes


def _send_users(
    config: Config, warehouse: Warehouse, target: VersionWriter, version: str, ranges: slots.Ranges
) -> Counter[Outcome]:
    files, erasures = warehouse.vectors.table.snapshot().of(version), warehouse.erasures.load(ranges)
    chunks = scan((files, VECTOR_SCHEMA), ranges=ranges, chunk_rows=VECTOR_CHUNK_ROWS)
    latest = (without_lapsed(current(rows, erasures), _expired_before(config)) for (rows,) in chunks)
    batches = one_ahead((rows, _digests(rows)) for rows in latest)
    return sum((_send_rows(target, rows, digests) for rows, digests in batches), Counter())


def _expired_before(config: Config) -> datetime:
    """Any record written before this has expired, so a tombstone from then has nothing left to hide."""
    return datetime.now(UTC) - config.redis.expiry


def _digests(rows: pa.Table) -> NDArray[np.void]:
    return np.frombuffer(b"".join(map(digest, rows["user"].to_pylist())), "V16")


def _send_rows(target: VersionWriter, rows: pa.Table, digests: NDArray[np.void]) -> Counter[Outcome]:
    header = {name: micros_of(rows[name]) for name in ("cutoff", "timelines_version", "last_event_at", "fingerprint")}

    def of(users: Ints, *names: str) -> dict[str, Ints]:
        return {name: header[name][users] for name in names or header}

    outcomes = np.full(len(rows), Outcome.NEEDS_VECTOR, np.uint8)
    if len(empty := np.flatnonzero(pc.equal(rows["state"], "empty"))):
        outcomes[empty] = target.clear(digests[empty], **of(empty, "cutoff", "timelines_version"))
    if len(renewed := np.flatnonzero(pc.equal(rows["state"], "renewed"))):
        outcomes[renewed] = target.renew(digests[renewed], **of(renewed))
    if len(whole := np.flatnonzero(outcomes == Outcome.NEEDS_VECTOR)):
        vectors = rows["vector"].take(whole) if len(whole) < len(rows) else rows["vector"]
        outcomes[whole] = target.write(digests[whole], halves_of(vectors), **of(whole))
    return Counter({Outcome(outcome): count for outcome, count in enumerate(np.bincount(outcomes).tolist()) if count})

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
from longhist.jobs.prefetch import one_ahead
from longhist.jobs.redis_connection import announce, connect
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

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishReport:
    written: int
    stale: int  # Redis already held something newer
    refused: int
    failures: list[str] = field(default_factory=list)


def publish(
    config: Config, warehouse: Warehouse, versions: Sequence[str] | None = None, ranges: slots.Ranges | None = None
) -> PublishReport:
    """Everyone, or only those in `ranges` while Redis is known to hold the rest."""
    versions = versions or served_versions(warehouse)
    outcomes: Counter[Outcome] = Counter()
    with connect(config, warehouse) as writer:
        announce(writer, warehouse)
        outcomes[Outcome.INSIDE_LAG] = warehouse.commit_staged(writer.now())
        for version in versions:
            try:
                outcomes += _publish_version(config, warehouse, writer, version, ranges)
            except VersionUnavailableError:
                if version in warehouse.rollout.state().served:
                    raise
                log.info("%s was retired meanwhile", version)
        seed_recent_events(config, warehouse, writer, only_if_missing=ranges is not None)
    refusals = {outcome: count for outcome, count in outcomes.items() if outcome.refused and count}
    failures = [f"{count:,} vectors were refused: {outcome.reason}." for outcome, count in refusals.items()]
    return PublishReport(outcomes[Outcome.WRITTEN], outcomes[Outcome.STALE], sum(refusals.values()), failures)


def _publish_version(
    config: Config, warehouse: Warehouse, writer: StoreWriter, version: str, ranges: slots.Ranges | None
) -> Counter[Outcome]:
    warehouse.compact_vectors(version)
    erasures = warehouse.erasures.load()
    lapsed = datetime.now(UTC) - config.redis.expiry

    def send_all(target: VersionWriter, ranges: slots.Ranges) -> Counter[Outcome]:
        outcomes: Counter[Outcome] = Counter()
        files = warehouse.vectors.table.snapshot().of(version)
        chunks = scan((files, VECTOR_SCHEMA), ranges=ranges, chunk_rows=VECTOR_CHUNK_ROWS)
        winners = (without_lapsed(current(rows, erasures), lapsed) for (rows,) in chunks)
        for rows, digests in one_ahead((rows, _digests(rows)) for rows in winners):
            outcomes += _send(target, rows, digests)
        return outcomes

    if ranges is not None and writer.is_complete(version):
        return send_all(writer.update(version), ranges)
    with writer.begin(version) as publication:
        outcomes = send_all(publication, slots.ALL)
        # Read again: someone may have been forgotten meanwhile, while Redis was empty or not yet serving this version.
        erased = warehouse.erasures.load().rows.filter(pc.field("erased_at") > lapsed)
        publication.erase(erased["digest"].to_pylist(), micros_of(erased["erased_at"]))
        publication.complete()
    return outcomes


def _digests(rows: pa.Table) -> NDArray[np.void]:
    return np.frombuffer(b"".join(map(digest, rows["user"].to_pylist())), "V16")


def _send(target: VersionWriter, rows: pa.Table, digests: NDArray[np.void]) -> Counter[Outcome]:
    header = {name: micros_of(rows[name]) for name in ("cutoff", "timelines_version", "last_event_at", "fingerprint")}

    def of(users: Ints, *names: str) -> dict[str, Ints]:
        return {name: header[name][users] for name in names or header}

    outcomes = np.full(len(rows), Outcome.NEEDS_VECTOR, np.uint8)
    if len(empty := np.flatnonzero(pc.equal(rows["state"], "empty"))):
        outcomes[empty] = target.clear(digests[empty], **of(empty, "cutoff", "timelines_version"))
    if len(renewed := np.flatnonzero(pc.equal(rows["state"], "renewed"))):
        outcomes[renewed] = target.renew(digests[renewed], **of(renewed))
    if len(whole := np.flatnonzero(outcomes == Outcome.NEEDS_VECTOR)):
        outcomes[whole] = target.write(digests[whole], halves_of(rows["vector"].take(whole)), **of(whole))
    return Counter({Outcome(outcome): count for outcome, count in enumerate(np.bincount(outcomes).tolist()) if count})

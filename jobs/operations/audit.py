"""`audit`: is what the ranker reads what the plain model makes of the timelines?"""

import random
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.featurestore import Record, StoreWriter, digest
from longhist.jobs.config import Config
from longhist.jobs.redis_connection import connect
from longhist.jobs.refresh.cutoffs import served_versions
from longhist.jobs.refresh.triage import fingerprints, histories_at
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.jobs.warehouse.vectors import HEADER_SCHEMA, current
from longhist.model.fast.agreement import MIN_COSINE, cosines, matches
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inputs.history import Timelines, to_micros

# Channels are centred and scaled over this many users, however few are checked.
REFERENCE_USERS = 64
MIN_REFERENCE_USERS = 8
MAX_SHARE_OFF = 1 / 8
FP16_SMALLEST = 2**-24


@dataclass
class AuditReport:
    checked: int = 0
    matched: int = 0
    outdated: int = 0  # late data has changed their past, and the next refresh will encode them
    missing: int = 0
    mismatched: int = 0
    lowest_cosine: float | None = None
    failures: list[str] = field(default_factory=list)


def audit(config: Config, warehouse: Warehouse, users: int, device: str | None = None) -> AuditReport:
    report = AuditReport()
    with connect(config, warehouse) as writer:
        for version in served_versions(warehouse):
            sample = _sample(warehouse, version, max(users, REFERENCE_USERS))
            _audit_version(warehouse, writer, version, sample, users, device or config.encode.device, report)
    if report.missing:
        report.failures.append(
            f"Redis has no sound record for {report.missing} of {report.checked} users. Run `longhist publish`."
        )
    if report.mismatched:
        report.failures.append(
            f"{report.mismatched} of {report.checked} vectors in Redis are not what the plain model gives. "
            "Run `longhist publish` and audit again; if they still differ, the encoder is at fault: roll back."
        )
    return report


def _sample(warehouse: Warehouse, version: str, count: int) -> list[str]:
    """The users who follow a random slot. Slots are a hash, so that is a random sample."""
    files, erasures = warehouse.vectors.table.snapshot().of(version), warehouse.erasures.load()
    start, users = random.randrange(1, slots.SLOTS), []
    for part in ((start, slots.SLOTS), (0, start)):
        for (rows,) in scan((files, HEADER_SCHEMA), ranges=[part]):
            users += current(rows, erasures).filter(pc.field("state") != "empty")["user"][:count].to_pylist()
            if len(users) >= count:
                return users[:count]
    return users


def _timelines_of(pinned: PinnedTimelines, held: dict[str, Record]) -> Timelines:
    """Each is read for the cutoff of its record, since a bot's is not read whole."""
    by_cutoff = defaultdict(list)
    for user, record in held.items():
        by_cutoff[to_micros(record.cutoff)].append(user)
    events = [pinned.of([]).events, *(pinned.of(users, cutoff).events for cutoff, users in by_cutoff.items())]
    return Timelines.from_events(pa.concat_tables(events)).including(pa.array(held, pa.string()))


def _audit_version(
    warehouse: Warehouse,
    writer: StoreWriter,
    version: str,
    sample: list[str],
    count: int,
    device: str,
    report: AuditReport,
) -> None:
    """The first `count` users of `sample` are checked. The rest only give each channel its mean and scale."""
    found = zip(sample, writer.records(version, list(map(digest, sample))), strict=True)
    sound = {user: record for user, record in found if isinstance(record, Record) and record.vector is not None}
    held = {user: sound.pop(user) for user in sample[:count] if user in sound}
    report.checked += len(sample[:count])
    report.missing += len(sample[:count]) - len(held)

    pinned = warehouse.timelines.pin()
    timelines = _timelines_of(pinned, held)
    records = [held[user] for user in timelines.users.to_pylist()]
    cutoffs = np.array([to_micros(record.cutoff) for record in records], np.int64)
    manifest = warehouse.models.manifest(version)
    histories = histories_at(timelines, cutoffs, manifest)
    same = fingerprints(histories).view(np.uint64) == np.array([record.fingerprint for record in records], np.uint64)
    behind = np.array([record.timelines_version < pinned.version for record in records], bool)
    report.outdated += int((~same & behind).sum())
    report.mismatched += int((~same & ~behind).sum())

    if len(comparable := np.flatnonzero(same)):
        encoder = BatchEncoder.load(warehouse.models.folder(version), device=device, plain=True)
        fresh = encoder.encode(histories.take(comparable))
        served = np.array([records[user].vector for user in comparable])
        reference = np.array([record.vector for record in sound.values()], np.float32).reshape(-1, fresh.shape[1])
        # The encoder's output and the counters after it are compared apart, or either would hide a fault in the other.
        parts = [part for part in np.split(np.arange(manifest.width), [manifest.size.output_width]) if len(part)]
        alike = np.all([_alike(served[:, part], fresh[:, part], reference[:, part]) for part in parts], axis=0)
        report.matched += int(alike.sum())
        report.mismatched += int((~alike).sum())
        lowest = float(np.nan_to_num(cosines(fresh, served)).min())
        report.lowest_cosine = lowest if report.lowest_cosine is None else min(lowest, report.lowest_cosine)


def _alike(
    served: NDArray[np.float32], fresh: NDArray[np.float32], reference: NDArray[np.float32]
) -> NDArray[np.bool_]:
    if len(fresh) + len(reference) >= MIN_REFERENCE_USERS:
        return matches(np.vstack([served, reference]), np.vstack([fresh, reference]))[: len(fresh)]
    # So few users give a channel no scale but its own value. Rounding moves few channels by half of that.
    is_off = np.abs(served - fresh) > np.abs(fresh) / 2 + FP16_SMALLEST
    return np.asarray((cosines(served, fresh) >= MIN_COSINE) & (is_off.sum(1) <= MAX_SHARE_OFF * (fresh != 0).sum(1)))

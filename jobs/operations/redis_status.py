"""The part of `status` that compares Redis with the warehouse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

import pyarrow as pa

from longhist.featurestore import Incident, Kind, Record, StoreWriter, digest
from longhist.jobs.config import Config
from longhist.jobs.warehouse.erasures import StoredErasures
from longhist.jobs.warehouse.rollout import Rollout

ERASURES_CHECKED = 2_000  # the newest, since those are what a snapshot or a failover loses
PUBLISH = "Run `longhist publish`."


@dataclass
class VersionInRedis:
    readable: bool
    in_redis: float | None = None  # the share of the sampled vectors that Redis holds
    outdated_in_redis: float | None = None  # the share for which it holds an older record than the warehouse
    failures: list[str] = field(default_factory=list)


def compare_version(
    config: Config, writer: StoreWriter, version: str, sample: pa.Table, now: datetime
) -> VersionInRedis:
    """`sample` has some users' current rows of `vectors`."""
    found, incidents = VersionInRedis(writer.is_complete(version)), writer.incidents(version)
    rows, published_at = sample.to_pylist(), writer.published_at(version) or now
    missing, outdated = [], []
    for row, record in zip(rows, writer.records(version, [digest(row["user"]) for row in rows]), strict=True):
        if not isinstance(record, Record):
            missing.append(row["written_at"])
        elif (record.cutoff, record.timelines_version) < (row["cutoff"], row["timelines_version"]):
            outdated.append(row["written_at"])
    if rows:
        found.in_redis = round(1 - len(missing) / len(rows), 4)
        found.outdated_in_redis = round(len(outdated) / len(rows), 4)

    # While a run is under way, Redis lacks its rows for a good reason. After a failover, they may have been lost.
    lost = [written_at for written_at in missing if written_at <= published_at]
    unsent = outdated + [written_at for written_at in missing if written_at > published_at]
    is_late = any(now - written_at > config.status.publish_overdue_after for written_at in unsent)
    if harmful := sorted(incident.value for incident in incidents - {Incident.REPLACED}):
        fault = f"Redis {' and '.join(harmful)} since model {version} was published, so the ranker's reads fail."
    elif not found.readable:
        fault = f"Redis does not hold all of model {version}, so the ranker's reads fail."
    elif lost and 1 - len(lost) / len(rows) < config.status.min_in_redis:
        fault = f"Redis holds only {found.in_redis:.1%} of model {version}'s vectors."
    elif unsent and (is_late or incidents):
        cause = f", and has {Incident.REPLACED.value}" if incidents else ""
        fault = f"Redis lacks the latest vector of {len(unsent):,} of {len(rows):,} users of model {version}{cause}."
    else:
        return found
    found.failures.append(f"{fault} {PUBLISH}")
    return found


def disagreements(writer: StoreWriter, rollout: Rollout, erasures: StoredErasures) -> Iterator[str]:
    """On what is served, and on who is forgotten. The warehouse was read first, so Redis may be ahead of it."""
    if (state := writer.state()) is None:
        return
    if state.sequence < rollout.sequence and (state.live, set(state.served)) != (rollout.live, set(rollout.served)):
        yield (
            f"Redis serves {_listed(state.served, state.live)}, "
            f"but the warehouse serves {_listed(rollout.served, rollout.live)}. {PUBLISH}"
        )
    newest = erasures.newest(ERASURES_CHECKED).rows
    digests, times = newest["digest"].to_pylist(), newest["erased_at"].to_pylist()
    served = {
        user
        for version in state.served
        for user, erased_at, record in zip(digests, times, writer.records(version, digests), strict=True)
        if isinstance(record, Record) and record.kind == Kind.VECTOR and record.cutoff <= erased_at
    }
    if served:
        yield f"Redis holds vectors of {len(served):,} forgotten users. {PUBLISH}"


def _listed(served: Iterable[str], live: str | None) -> str:
    return ", ".join(f"{version} (live)" if version == live else version for version in sorted(served)) or "nothing"

"""`inspect`: one user's timeline, where the cutoff falls in it, and what is stored for them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow.compute as pc

from longhist.featurestore import Record, StoreError, digest
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.operations.forget import spellings, users_with_data
from longhist.jobs.redis_connection import connect_unchecked
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.vectors import VECTOR_SCHEMA, current
from longhist.model.inputs.history import NEVER, Timelines, to_micros

EVENTS_SHOWN = 20


@dataclass(frozen=True)
class StoredVector:
    cutoff: datetime
    last_event_at: datetime | None
    timelines_version: int
    vector: list[float] | None

    def __str__(self) -> str:
        start = ", ".join(f"{value:.3f}" for value in (self.vector or [])[:4])
        return f"cutoff {self.cutoff:%F %T}, " + (
            f"{len(self.vector)} values: {start}, …" if self.vector else "no history"
        )


@dataclass(frozen=True)
class VersionVectors:
    model_version: str
    warehouse: StoredVector | None
    redis: StoredVector | str | None  # or why Redis could not say


@dataclass(frozen=True)
class InspectReport:
    user: str
    cutoff: datetime
    events: list[dict[str, Any]]
    later_events: list[dict[str, Any]]
    vectors: list[VersionVectors]

    def __str__(self) -> str:
        lines = [f"{self.user}: {len(self.events):,} events before the cutoff, {len(self.later_events):,} from it on"]
        if len(self.events) > EVENTS_SHOWN:
            lines.append(f"  … {len(self.events) - EVENTS_SHOWN:,} earlier; --json has them all")
        lines += map(_line, self.events[-EVENTS_SHOWN:])
        lines.append(f"  {self.cutoff:%F %T}  ── cutoff (UTC) ──")
        lines += map(_line, self.later_events[:EVENTS_SHOWN])
        for stored in self.vectors:
            lines.append(f"model {stored.model_version}")
            lines += [f"  warehouse  {stored.warehouse or 'nothing'}", f"  Redis      {stored.redis or 'nothing'}"]
        return "\n".join(lines)


def inspect(config: Config, warehouse: Warehouse, given: str, cutoff: datetime | None) -> InspectReport:
    user = _user(warehouse, given)
    rollout = warehouse.rollout.state()
    lag = warehouse.models.manifest(rollout.live).lag if rollout.live else config.model.lag
    cutoff = cutoff or datetime.now(UTC) - lag
    pinned = warehouse.timelines.pin()
    history, timeline = pinned.of([user], to_micros(cutoff)).before(to_micros(cutoff)), pinned.of([user])
    return InspectReport(
        user,
        cutoff,
        _as_logged(history),
        _as_logged(timeline.keep(timeline.times >= to_micros(cutoff))),
        [
            VersionVectors(
                version, _in_warehouse(warehouse, version, user), _in_redis(config, warehouse, version, user)
            )
            for version in rollout.served
        ],
    )


def _user(warehouse: Warehouse, given: str) -> str:
    try:
        user, *others = spellings(given)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return next(iter(users_with_data(warehouse, others)), user) if others else user


def _as_logged(timeline: Timelines) -> list[dict[str, Any]]:
    events: list[dict[str, Any]] = timeline.events.drop_columns("content").to_pylist()
    for event in events:
        kind, _, name = event.pop("user").partition(":")
        event |= {"puid": name if kind == "puid" else None, "uniq_id": name if kind == "uniq" else None}
        event["clicked"] = event["clicked_at"] is not None
    return events


def _line(event: dict[str, Any]) -> str:
    what = "  ".join(filter(None, [event["item_id"], event["text"] or event["query"]])).replace("\n", " ")
    return f"  {event['timestamp']:%F %T}  {event['surface']:<12} {'click' if event['clicked'] else '':<5}  {what[:80]}"


def _in_warehouse(warehouse: Warehouse, version: str, user: str) -> StoredVector | None:
    slot = slots.around([user])
    for (rows,) in scan((warehouse.vectors.files(version, NEVER), VECTOR_SCHEMA), ranges=slot):
        for row in current(rows.filter(pc.field("user") == user), warehouse.erasures.load(slot)).to_pylist():
            vector = row["vector"] and np.frombuffer(row["vector"], "<f2").tolist()
            return StoredVector(row["cutoff"], row["last_event_at"], row["timelines_version"], vector)
    return None


def _in_redis(config: Config, warehouse: Warehouse, version: str, user: str) -> StoredVector | str | None:
    try:
        with connect_unchecked(config, warehouse, patient=False) as writer:
            (record,) = writer.records(version, [digest(user)])
    except StoreError as error:
        return str(error)
    if not isinstance(record, Record):
        return None if record is None else str(record)
    vector = None if record.vector is None else record.vector.tolist()
    return StoredVector(record.cutoff, record.last_event_at, record.timelines_version, vector)

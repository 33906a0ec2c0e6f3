"""Simulated users with full buffers of recent events, who come back for one page after another."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from longhist.featurestore.events import Event, checked
from longhist.jobs.simulation import simulate
from longhist.jobs.simulation.behaviour import SURFACES
from longhist.model.inputs.history import EVENT_SCHEMA, Timelines
from longhist.model.manifest import Manifest, Size
from longhist.model.network import Model
from longhist.model.training.census import count_population

EVENTS, FULL_WINDOW = 200, 100


@dataclass(frozen=True)
class Visits:
    events: dict[str, list[Event]]
    """Each user's, as Redis gives them. A request sees those before its time, which fill the encoder's window."""
    requests: list[tuple[str, dict[str, Any]]]
    """A user and a context for each page view, user by user in order of time."""
    ads: list[Event]


def model_of(size: Size, visits: Visits) -> Model:
    """Random weights, and the counts of these users' events, so that looking up a key costs what it does in use."""
    surfaces = {name: surface.kind for name, surface in SURFACES.items()}
    model = Model(Manifest(surfaces=surfaces, target_surface="search_ads", lag=timedelta(days=2), size=size))
    rows = [event | {"user": user} for user, events in visits.events.items() for event in events]
    timelines = Timelines.from_events(pa.Table.from_pylist(rows, EVENT_SCHEMA))
    model.population = count_population([timelines], model.manifest)
    return model.requires_grad_(False).eval()


def made_up_visits(candidates: int, seed: int = 5) -> Visits:
    with tempfile.TemporaryDirectory() as scratch:
        simulate(
            Path(scratch), users=40, days=20, seed=seed, end=datetime(2026, 1, 1, tzinfo=UTC), file_format="parquet"
        )
        rows = pq.read_table(Path(scratch, "logs/events")).sort_by("timestamp").to_pylist()
        clicks = pq.read_table(Path(scratch, "logs/clicks")).to_pylist()
    clicked_at, timelines = {row["impression_id"]: row["timestamp"] for row in clicks}, defaultdict(list)
    for row in {row["event_id"]: row for row in rows}.values():
        timelines[f"uniq:{row['uniq_id']}"].append(checked(row | {"clicked_at": clicked_at.get(row["event_id"])}))
    events = {user: timeline[-EVENTS:] for user, timeline in timelines.items() if len(timeline) >= EVENTS}
    requests = [
        (user, {name: event[name] for name in ("timestamp", "query", "page", "device") if name in event})
        for user, timeline in events.items()
        for event in timeline[FULL_WINDOW:]
        if event["surface"] == "query"
    ]
    items = {row["item_id"]: checked(row) for row in rows if row["item_features"]}.values()
    ads = [{name: item[name] for name in ("item_id", "text", "item_features")} for item in items]
    return Visits(events, requests, (ads * (1 + candidates // len(ads)))[:candidates])

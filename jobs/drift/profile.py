"""What a model version's training data was like. It lies in the version's folder, and holds no user or text."""

import base64
import json
from dataclasses import asdict, dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.drift.daily import Day, Events
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.timelines import PinnedTimelines

PROFILE_FILE = "profile.json"
MAPPING_KEYS = {"where", "timezone", "timestamp_format", "clicks_within"}
REFERENCE_DAYS = 28
NO_EVENTS = Day(0, 0, {"volume": 0})

Mappings = dict[str, dict[str, str]]
"""For each source, the settings that decide what its rows become."""


@dataclass(frozen=True)
class Profile:
    mappings: Mappings
    sampled_share: float
    until: date
    days: dict[str, list[Day]]  # for each surface, the last days before `until`
    items: NDArray[np.uint32]  # hashes of the sample's item ids

    @classmethod
    def of(cls, config: Config, pinned: PinnedTimelines, until: datetime) -> Self:
        events, days = Events.sample(pinned, before=until), {}
        by_surface = events.days()
        end = max((max(by_date) for by_date in by_surface.values()), default=until.date())  # it may be part of a day
        for surface, by_date in by_surface.items():
            # In the first days of a log every item is new, so only the later half of a short log is kept.
            count = min(REFERENCE_DAYS, (end - min(by_date)).days // 2)
            days[surface] = [by_date.get(end - timedelta(back), NO_EVENTS) for back in range(count, 0, -1)]
        return cls(mappings_of(config), events.share, end, days, events.items())

    @classmethod
    def read(cls, warehouse: Warehouse, version: str) -> Self | None:
        """None for an untrained version, or one from a release that recorded none."""
        if not storage.exists(file := f"{warehouse.uri}/models/{version}/{PROFILE_FILE}"):
            return None
        fields = json.loads(storage.read_bytes(file))
        return cls(
            mappings=fields["mappings"],
            sampled_share=fields["sampled_share"],
            until=date.fromisoformat(fields["until"]),
            days={surface: [Day(**day) for day in days] for surface, days in fields["days"].items()},
            items=np.frombuffer(base64.b64decode(fields["items"]), "<u4"),
        )

    def write(self, folder: Path) -> None:
        encoded = {"until": self.until.isoformat(), "items": base64.b64encode(self.items.astype("<u4").data).decode()}
        (folder / PROFILE_FILE).write_text(json.dumps(asdict(self) | encoded), encoding="utf-8")


def mappings_of(config: Config) -> Mappings:
    mappings = {}
    for name, source in config.sources.items():
        settings = source.model_dump(mode="json", include=MAPPING_KEYS, exclude_defaults=True)
        settings |= {f"columns.{column}": sql for column, sql in source.columns.items()}
        if source.catalog:
            settings["catalog"] = "joined"
            settings |= {f"catalog.columns.{column}": sql for column, sql in source.catalog.columns.items()}
        mappings[name] = settings
    return mappings

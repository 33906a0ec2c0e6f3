"""Write the logs a day at a time and a group of users at a time, so that memory does not grow with either."""

import contextlib
import functools
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from tqdm import tqdm

from longhist.jobs.errors import UsageError
from longhist.jobs.simulation.behaviour import SECONDS_PER_DAY, SURFACES, Day
from longhist.jobs.simulation.files import FORMATS, DailyLog
from longhist.jobs.simulation.inventory import Inventory
from longhist.jobs.simulation.people import People
from longhist.jobs.simulation.rows import by_day, click_rows, deliveries, event_rows

EVENTS_AT_ONCE = 100_000
USERS_AT_ONCE = 20_000


@dataclass(frozen=True)
class Simulation:
    """`config` is a longhist.toml that reads these logs from their folder. Rows include repeats."""

    folder: Path
    start: datetime
    end: datetime
    files: int
    event_rows: int
    click_rows: int
    config: str


def simulate(
    folder: Path,
    *,
    users: int = 1000,
    days: int = 90,
    mean_events: float = 1200,
    accounts: float = 0.6,
    seed: int = 0,
    end: datetime | None = None,
    file_format: str = "csv",
) -> Simulation:
    """Write `logs/events/DAY.csv` and `logs/clicks/DAY.csv` under `folder`.

    `mean_events` is an account's mean history length, and `accounts` their share of the users. The same arguments
    give the same rows: another `end` only shifts their times.
    """
    if min(users, days) < 1 or not 0 < mean_events < float("inf") or seed < 0 or not 0 <= accounts <= 1:
        raise UsageError("Users, days and mean events must be positive, the seed not negative, and accounts 0 to 1.")
    if file_format not in FORMATS:
        raise UsageError(f'Unknown format "{file_format}". Known: {", ".join(FORMATS)}.')
    if any(path.is_file() for path in (folder / "logs").rglob("*")):
        raise UsageError(f"{folder / 'logs'} already holds files. Remove them, or name another folder.")
    end = (end or datetime.now(UTC)).astimezone(UTC).replace(microsecond=0)
    if days > (end - datetime(1980, 1, 1, tzinfo=UTC)).days:
        raise UsageError(f"{days:,} days before {end:%Y-%m-%d} is before 1980, where `ingest` rejects every row.")
    start = end - timedelta(days)
    start_ms = int(start.timestamp()) * 1000

    inventory = Inventory.invent(np.random.default_rng([seed, 0]))
    group_size = int(np.clip(EVENTS_AT_ONCE * days / mean_events, 1, USERS_AT_ONCE))

    @functools.lru_cache(maxsize=1)
    def people_from(first: int) -> People:
        numbers = range(first, min(first + group_size, users))
        return People.invent(np.random.default_rng([seed, 1, first]), numbers, days, mean_events, accounts)

    with contextlib.ExitStack() as stack:
        event_log, click_log = logs = [DailyLog(folder / "logs" / name, file_format) for name in ("events", "clicks")]
        for log in logs:
            stack.callback(log.close)
        for day in tqdm(range(days), "simulate", unit="day", disable=None, leave=False):
            for group, first in enumerate(range(0, users, group_size)):
                rng, people = np.random.default_rng([seed, 2, first, day]), people_from(first)
                events = Day(rng, people, inventory, day).events()
                shown = event_rows(events, people, inventory, f"{day}-{group}", start_ms)
                clicked = np.flatnonzero(~np.isnan(events.clicked_at))
                click_times = events.clicked_at[clicked]
                clicks = click_rows(shown.take(clicked), click_times, start_ms)
                for log, rows, times in ((event_log, shown, events.time), (click_log, clicks, click_times)):
                    arriving, arrival = deliveries(rng, times, days * SECONDS_PER_DAY)
                    for utc_day, part in by_day(rows.take(arriving), arrival, start_ms):
                        log.append(utc_day, part)
            for log in logs:
                log.close(before=start.timestamp() // SECONDS_PER_DAY + day + 1)
    files = event_log.files + click_log.files
    return Simulation(folder, start, end, files, event_log.rows, click_log.rows, _config(file_format))


def _config(file_format: str) -> str:
    surfaces = "".join(f'{name} = "{surface.kind}"\n' for name, surface in SURFACES.items())
    sources = "".join(f'\n[sources.{name}]\npath = "logs/{name}/*.{file_format}"\n' for name in ("events", "clicks"))
    return f"[surfaces]\n{surfaces}{sources}"

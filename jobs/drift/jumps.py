"""Whether the newest days' data has jumped away from what a served version was trained on.

Each day is held against the days before it, starting from the version's last days of training. A slow drift therefore
passes. A day that jumps does not join them, so a lasting change is reported until a new version has learned it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from longhist.jobs.config import Config
from longhist.jobs.drift.daily import Day, Events
from longhist.jobs.drift.profile import NO_EVENTS, REFERENCE_DAYS, Profile
from longhist.jobs.warehouse import Warehouse

MAX_FACTOR = 2  # by which volume and click rate may leave the earlier days' range
MAX_SHARE_CHANGE = 0.25  # by which the shares of events may
MIN_REFERENCE_DAYS = 2
MIN_EVENTS, MIN_USERS, MIN_CLICKS = 100, 20, 20  # in a day's sample, for it to be judged
REPORTED_DAYS = 3
DAY = timedelta(days=1)


@dataclass(frozen=True)
class Jump:
    surface: str
    measure: str
    day: date
    value: float
    usual: tuple[float, float]

    def __str__(self) -> str:
        value, low, high = (format(x, ",.0f" if self.measure == "volume" else ".1%") for x in (self.value, *self.usual))
        return f"{self.measure} on {self.surface} was {value} on {self.day}, and {low} to {high} before"


def drift_failures(config: Config, warehouse: Warehouse) -> list[str]:
    served = {version: Profile.read(warehouse, version) for version in warehouse.rollout.state().served}
    if not (profiles := {version: profile for version, profile in served.items() if profile}):
        return []
    now, share = datetime.now(UTC), min(profile.sampled_share for profile in profiles.values())
    events = Events.sample(warehouse.timelines.pin(), before=now, at_most=share)
    delay = max([config.model.lag, *(source.overdue_after or config.model.lag for source in config.sources.values())])
    failures = []
    for version, profile in profiles.items():
        found = recent_jumps(profile, events.days(profile.items), (now - delay).date())
        if found := [jump for jump in found if jump.measure not in config.status.ignore_jumps]:
            failures.append(
                f"The data has changed under model {version}: {'; '.join(map(str, found))}. If the logs or the mapping "
                "are wrong, correct them and run `longhist backfill`. If not, train and promote a new version."
            )
    return failures


def recent_jumps(profile: Profile, days: dict[str, dict[date, Day]], complete_before: date) -> list[Jump]:
    """The latest of each kind. Before `complete_before`, every source has delivered its events and clicks."""
    if not days:
        return []
    newest = max(max(by_date) for by_date in days.values())
    first = min(profile.until, newest - timedelta(REPORTED_DAYS - 1))
    dates = [first + timedelta(number) for number in range((newest - first).days + 1)]
    latest = {}
    for surface, trained_on in profile.days.items():
        by_date = days.get(surface, {})
        # Too few events or clicks mean nothing while more may come, and logs may end in the middle of a day.
        last_judged_for_a_fall = {
            "click_rate": min(complete_before - DAY, newest),
            "volume": max([min(complete_before, newest), *by_date]) - DAY,
        }
        for jump in _jumps(surface, trained_on, [(each, by_date.get(each, NO_EVENTS)) for each in dates]):
            last_judged = last_judged_for_a_fall.get(jump.measure, newest) if jump.value < jump.usual[0] else newest
            if 0 <= (last_judged - jump.day).days < REPORTED_DAYS:
                latest[surface, jump.measure] = jump
    return list(latest.values())


def _jumps(surface: str, trained_on: Sequence[Day], days: Sequence[tuple[date, Day]]) -> Iterator[Jump]:
    for measure in sorted({name for day in trained_on for name in day.measures}):
        is_volume = measure == "volume"
        usual = deque((day for day in trained_on if is_volume or _is_large(day)), REFERENCE_DAYS)
        for when, day in days:
            if len(usual) < MIN_REFERENCE_DAYS or not (is_volume or _is_large(day)):
                continue
            values = [each.measures[measure] for each in usual]
            if has_jumped := _has_jumped(measure, day, usual, min(values), max(values)):
                yield Jump(surface, measure, when, day.measures[measure], (min(values), max(values)))
            if is_volume or not has_jumped:  # more or fewer events do not mislead a model, so a new level is accepted
                usual.append(day)


def _has_jumped(measure: str, day: Day, usual: Sequence[Day], low: float, high: float) -> bool:
    value = day.measures[measure]
    if measure == "volume":
        return (_is_large(day) and value > high * MAX_FACTOR) or (
            all(map(_is_large, usual)) and value < low / MAX_FACTOR
        )
    if measure == "click_rate":
        has_risen = value > high * MAX_FACTOR and value * day.events >= MIN_CLICKS
        return has_risen or (value < low / MAX_FACTOR and low * day.events >= MIN_CLICKS)
    return value > high + MAX_SHARE_CHANGE or (measure.startswith("null_") and value < low - MAX_SHARE_CHANGE)


def _is_large(day: Day) -> bool:
    return day.events >= MIN_EVENTS and day.users >= MIN_USERS

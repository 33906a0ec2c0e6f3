"""One day of searching, browsing and clicking.

These numbers were chosen before any model was trained on them. Quality figures rest on them: do not tune them.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from longhist.jobs.simulation.inventory import TOPICS, Inventory
from longhist.jobs.simulation.people import Floats, Ints, People

SECONDS_PER_DAY = 86_400
QUERIES_PER_SESSION = 3


@dataclass(frozen=True)
class Surface:
    kind: str
    share: float  # of all events
    page: str
    most_ads: int = 0  # in one request
    on_topic: float = 0  # how often an ad is chosen by the query, which it then answers
    base_logit: float = 0


SURFACES = {
    "search_ads": Surface("ads", 0.14, "results", most_ads=4, on_topic=0.6, base_logit=-3.2),
    "network_ads": Surface("ads", 0.13, "partner", most_ads=3, base_logit=-3.2),
    "product_gallery": Surface("ads", 0.03, "results", most_ads=7, on_topic=0.7, base_logit=-3.5),
    "query": Surface("organic", 0.40, "results"),
    "organic_click": Surface("organic", 0.30, "results"),
}
PER_QUERY = {name: surface.share / SURFACES["query"].share for name, surface in SURFACES.items()}


@dataclass(frozen=True)
class Events:
    """Columns of equal length. Times are in seconds from the start; -1 and NaN stand for none."""

    user: Ints
    time: Floats
    surface: Ints
    request: Ints
    query: Ints
    item: Ints
    position: Ints
    clicked_at: Floats

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class Day:
    """Sessions of a few queries on one topic. Everything else happens around those queries."""

    def __init__(self, rng: np.random.Generator, people: People, inventory: Inventory, day: int) -> None:
        self.rng, self.people, self.inventory = rng, people, inventory
        sessions = rng.poisson(people.events_per_day * SURFACES["query"].share / QUERIES_PER_SESSION)
        user = np.repeat(np.arange(len(sessions)), sessions)
        start = day + rng.normal(people.busiest_hour[user], 4) % 24 / 24
        arrived = start >= people.first_day[user]
        user, start = user[arrived], start[arrived]
        topic = self._topics(user, start, lasting=0.45, passing=0.35)

        lengths = rng.geometric(1 / QUERIES_PER_SESSION, len(user))
        session = np.repeat(np.arange(len(user)), lengths)
        elapsed = np.cumsum(20 + rng.exponential(70, len(session)))
        self.user, self.topic = user[session], topic[session]
        self.time = start[session] * SECONDS_PER_DAY + elapsed - elapsed[(np.cumsum(lengths) - lengths)[session]]
        self.query = inventory.draw(rng, "query", self.topic, people.tier[self.user])

    def events(self) -> Events:
        ads = [self._ads(name) for name, surface in SURFACES.items() if surface.kind == "ads"]
        return Events.concatenate([self._queries(), self._organic_clicks(), *ads])

    def _queries(self) -> Events:
        search = np.arange(len(self.user))
        return self._organic("query", search, self.time, self.query, np.full(len(search), -1))

    def _organic_clicks(self) -> Events:
        rng = self.rng
        search = np.repeat(np.arange(len(self.user)), rng.poisson(PER_QUERY["organic_click"], len(self.user)))
        page = self.inventory.draw(rng, "page", self.topic[search], self.people.tier[self.user[search]])
        time, position = self.time[search] + rng.uniform(2, 19, len(search)), rng.geometric(0.4, len(search))
        return self._organic("organic_click", search, time, page, position)

    def _organic(self, name: str, search: Ints, time: Floats, item: Ints, position: Ints) -> Events:
        surface, none = np.full(len(search), list(SURFACES).index(name)), np.full(len(search), -1)
        return Events(self.user[search], time, surface, 2 * search, none, item, position, np.full(len(search), np.nan))

    def _ads(self, name: str) -> Events:
        rng, surface = self.rng, SURFACES[name]
        requests = np.flatnonzero(rng.random(len(self.user)) < PER_QUERY[name] * 2 / (1 + surface.most_ads))
        sizes = rng.integers(1, surface.most_ads + 1, len(requests))
        search = np.repeat(requests, sizes)
        position = np.arange(len(search)) - np.repeat(np.cumsum(sizes) - sizes, sizes) + 1
        user, answers = self.user[search], surface.on_topic > 0

        # Ads on partners' pages come a while after the search, and know nothing of it.
        delay = np.full(len(requests), 0.2) if answers else 30 + rng.exponential(900, len(requests))
        time = self.time[search] + np.repeat(delay, sizes)
        targeted = self._topics(user, time / SECONDS_PER_DAY, lasting=0.35, passing=0.15)
        topic = np.where(rng.random(len(user)) < surface.on_topic, self.topic[search], targeted)
        ad = self.inventory.draw(rng, "ad", topic)

        logit = surface.base_logit + self._interest(user, time, ad) + 0.9 * answers * (topic == self.topic[search])
        clicked = rng.random(len(user)) < position**-0.6 / (1 + np.exp(-logit))
        # Most clicks take seconds; a few come from a tab that was left open for hours.
        wait = np.where(rng.random(len(user)) < 0.03, 10_000, 6) * rng.lognormal(0, 0.8, len(user))
        return Events(
            user,
            time,
            np.full(len(user), list(SURFACES).index(name)),
            2 * search + (not answers),
            self.query[search] if answers else np.full(len(user), -1),
            ad,
            position,
            np.where(clicked, time + wait, np.nan),
        )

    def _interest(self, user: Ints, time: Floats, ad: Ints) -> Floats:
        people, topic = self.people, self.inventory.topic[ad]
        return np.asarray(
            people.eagerness[user]
            + self.inventory.appeal[ad]
            + 0.9 * np.log1p(len(TOPICS) * people.lasting[user, topic])
            + 1.3 * (topic == people.passing_topic(user, time / SECONDS_PER_DAY))
            - 0.4 * (np.abs(self.inventory.tier[ad] - people.tier[user]) - 1)
        )

    def _topics(self, user: Ints, day: Floats, lasting: float, passing: float) -> Ints:
        """A lasting interest, the passing one or any topic, with these chances."""
        chance, any_topic = self.rng.random(len(user)), self.rng.integers(0, len(TOPICS), len(user))
        others = np.where(chance < lasting + passing, self.people.passing_topic(user, day), any_topic)
        return np.where(chance < lasting, self.people.lasting_topic(self.rng, user), others)

"""Who the users are. None of this is logged: it shows only in what they do."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from longhist.jobs.simulation.inventory import TIERS, TOPICS

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

DEVICE_TO_ACCOUNT = 550 / 1200  # the paper's mean history lengths
SKEW = 1.0
NEWCOMERS = 0.2
DAYS_OF_A_PASSING_INTEREST = 3


@dataclass(frozen=True)
class People:
    number: Ints
    has_account: NDArray[np.bool_]
    events_per_day: Floats
    first_day: Floats
    busiest_hour: Floats
    region: Ints
    device: Ints
    lasting: Floats  # [user, topic], summing to 1
    tier: Ints
    eagerness: Floats
    salt: Ints

    @classmethod
    def invent(cls, rng: np.random.Generator, numbers: range, days: int, mean_events: float, accounts: float) -> Self:
        count = len(numbers)
        has_account = rng.random(count) < accounts
        activity = np.minimum(rng.lognormal(-(SKEW**2) / 2, SKEW, count), 40)
        events = mean_events * np.where(has_account, 1, DEVICE_TO_ACCOUNT) * activity
        return cls(
            number=np.arange(numbers.start, numbers.stop),
            has_account=has_account,
            events_per_day=events / (days * (1 - NEWCOMERS / 2)),
            first_day=np.where(rng.random(count) < NEWCOMERS, rng.uniform(0, days, count), 0),
            busiest_hour=rng.uniform(0, 24, count),
            region=rng.integers(1, 31, count),
            device=rng.choice(3, count, p=[0.6, 0.3, 0.1]),
            lasting=rng.dirichlet(np.full(len(TOPICS), 0.25), count),
            tier=rng.integers(0, TIERS, count),
            eagerness=rng.normal(0, 0.5, count),
            salt=rng.integers(0, 2**31, count),
        )

    def lasting_topic(self, rng: np.random.Generator, user: Ints) -> Ints:
        below = self.lasting[user].cumsum(axis=1) < rng.random((len(user), 1))
        return np.asarray(np.minimum(below.sum(axis=1), len(TOPICS) - 1))

    def passing_topic(self, user: Ints, day: Floats) -> Ints:
        """What each is looking into just now. A hash decides, so that no day depends on those before it."""
        spell = (day / DAYS_OF_A_PASSING_INTEREST + self.salt[user] / 2**31).astype(np.uint64)
        mixed = (self.salt[user].astype(np.uint64) << np.uint64(24)) + spell
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
        return (mixed >> np.uint64(33)).astype(np.int64) % len(TOPICS)

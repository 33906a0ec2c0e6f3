"""The warehouse's side of recent events: seeding them from the timelines, erasing them, and switching them off."""

import itertools
import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import ArrayLike

from longhist.featurestore.claim import Claim
from longhist.featurestore.connection import Command
from longhist.featurestore.events import Event, unpack_live
from longhist.featurestore.keys import PARTITIONS, Digests, digest_rows
from longhist.featurestore.recent import ERASED

USERS_PER_TRIP = 2048
LIVE_PER_SEEDED = 4
"""Clicks and repeats take a place each among the live events, so those have more places than a seed."""


@dataclass(frozen=True)
class Progress:
    """How far one shard's seeds have come."""

    timelines_version: int
    basis: str
    """All else that the seeds depend on. When it changes, everyone is seeded again."""
    everyone_version: int
    """The version of the timelines at which everyone was last seeded."""
    everyone_at: int
    """When that began: milliseconds since 1970, by Redis's clock."""


class RecentWriter:
    def __init__(self, claim: Claim) -> None:
        self._claim, self._keys, self._connection = claim, claim.keys, claim.connection

    def is_on(self) -> bool:
        """Whether Redis takes live events for any user."""
        return any(self._connection.fetch([self._keys.live_terms(partition) for partition in PARTITIONS]))

    def is_complete(self) -> bool:
        """Whether every `recent` can be answered."""
        return all(self._connection.fetch([self._keys.seeding(partition, "covered") for partition in PARTITIONS]))

    def evictions(self) -> list[str]:
        """It changes whenever a server evicts a key, which may have been a seed."""
        servers = self._connection.servers([self._keys.state(partition) for partition in PARTITIONS])
        return sorted({f"{s.stamp.run_id} {s.stamp.evicted_keys}" for s in servers if s.stamp.evicted_keys})

    def begin(self, shard: tuple[int, int], events: int, surfaces: Iterable[str]) -> "Seeding":
        """Start taking live events on these surfaces, beside seeds of at most `events` each."""
        kept = {"keep": events * LIVE_PER_SEEDED, "expiry": str(self._claim.expiry_ms)}
        return Seeding(self._claim, shard, json.dumps(kept | {"surfaces": dict.fromkeys(surfaces, True)}))

    def erase(self, digests: Digests, erased_at: ArrayLike) -> None:
        """Delete events up to a time, in microseconds, and refuse them if they come again."""
        claim, keys, users = self._claim, self._keys, list(map(bytes, digest_rows(digests)))
        times = dict(zip(users, np.broadcast_to(erased_at, len(users)).tolist(), strict=True))
        for start in range(0, len(users), USERS_PER_TRIP):
            scripts = []
            for partition, group in _by_partition(users[start : start + USERS_PER_TRIP]).items():
                touched = [keys.live_terms(partition), *_keys_of(claim, group)]
                arguments = (claim.expiry_ms, *map(times.__getitem__, group))
                scripts.append(claim.script("erase_recent", partition, touched, *arguments, even_when_full=True))
            claim.run(scripts)

    def switch_off(self) -> None:
        """Delete everything. Readers fail from the first step on, and an interrupted call leaves `is_on` true."""
        marks = [self._keys.seeding(partition, name) for partition in PARTITIONS for name in ("covered", "shards")]
        terms = [self._keys.live_terms(partition) for partition in PARTITIONS]
        spared = set(map(str.encode, terms))
        listed = (key for key in self._connection.scan(self._keys.recent_pattern()) if key not in spared)
        doomed: Iterator[str | bytes] = itertools.chain(marks, listed, terms)
        while batch := list(itertools.islice(doomed, USERS_PER_TRIP)):
            self._connection.run([("UNLINK", key) for key in batch])


class Seeding:
    """One pass over a shard's users. Each partition counts its writes, so that `finish` notices any that were lost."""

    def __init__(self, claim: Claim, shard: tuple[int, int], terms: str) -> None:
        self._claim, self._keys, self._shard = claim, claim.keys, shard
        run = f"run-{secrets.token_hex(8)}"
        self._counters = [self._keys.seeding(partition, run) for partition in PARTITIONS]
        self._steps = [0] * len(PARTITIONS)
        touched = [[self._counters[partition], self._keys.live_terms(partition)] for partition in PARTITIONS]
        clocks = claim.run([claim.script("seed_begin", p, touched[p], terms, claim.expiry_ms) for p in PARTITIONS])
        self.began_at: int = min(clocks) // 1000
        """Milliseconds since 1970, by Redis's clock."""

    def progress(self) -> Progress | None:
        """What this shard has finished before, if every partition still says the same."""
        field = "{}/{}".format(*self._shard)
        found = set(self._claim.connection.run([("HGET", self._keys.seeding(p, "shards"), field) for p in PARTITIONS]))
        return Progress(**json.loads(found.pop())) if len(found) == 1 and all(found) else None

    def live(self, users: Sequence[bytes]) -> list[dict[bytes, Event]]:
        """Each user's live events, under the bytes by which `write` can remove them."""
        replies = self._claim.connection.run([("ZRANGE", self._keys.live(user), 0, -1) for user in users])
        members = [[member for member in reply if member != ERASED] for reply in replies]
        return [
            dict(zip(held, unpack_live(held, self._keys.live(user)), strict=True))
            for user, held in zip(users, members, strict=True)
        ]

    def write(self, seeds: Mapping[bytes, bytes], superseded: Mapping[bytes, Sequence[bytes]]) -> int:
        """Set users' seeds, and then remove some of their live events. Returns how many seeds were not stale."""
        claim, scripts = self._claim, []
        for partition, users in _by_partition(seeds).items():
            self._steps[partition] += 1
            arguments: Command = (claim.expiry_ms, self._steps[partition], *(seeds[user] for user in users))
            touched = [self._counters[partition], *_keys_of(claim, users)]
            scripts.append(claim.script("seed", partition, touched, *arguments))
        written: int = sum(claim.run(scripts))
        removals: list[Command] = [("ZREM", self._keys.live(user), *held) for user, held in superseded.items() if held]
        claim.connection.run(removals)
        return written

    def finish(self, progress: Progress) -> None:
        """Record the shard's progress. With that of the last shard, the events become readable."""
        claim, scripts = self._claim, []
        claim.connection.close()  # a primary that Sentinel has replaced goes on answering for some seconds
        for partition, steps in enumerate(self._steps):
            touched = [self._counters[partition], *(self._keys.seeding(partition, n) for n in ("shards", "covered"))]
            arguments = (claim.expiry_ms, steps, *self._shard, json.dumps(asdict(progress)))
            scripts.append(claim.script("seed_finish", partition, touched, *arguments, even_when_full=True))
        claim.run(scripts)
        claim.connection.run([("UNLINK", counter) for counter in self._counters])


def _by_partition(users: Iterable[bytes]) -> dict[int, list[bytes]]:
    groups = defaultdict(list)
    for user in users:
        groups[user[0]].append(user)
    return groups


def _keys_of(claim: Claim, users: Iterable[bytes]) -> list[str]:
    return [key for user in users for key in (claim.keys.seed(user), claim.keys.live(user))]

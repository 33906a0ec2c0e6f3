"""The ranker's side of recent events, with no I/O: each step yields Redis commands and is sent their replies."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any, TypeVar

from longhist.featurestore.connection import Command, Endpoint
from longhist.featurestore.errors import RecentEventsUnavailableError
from longhist.featurestore.events import Events, checked, pack_live, unpack_live, unpack_seed
from longhist.featurestore.keys import Keys, digest
from longhist.featurestore.lookup import Steps
from longhist.featurestore.scripts import script
from longhist.featurestore.users import canonical_user

T = TypeVar("T")
Commands = Generator[list[Command] | str, Any, T]

ERASED = b"erased"
"""The member of a user's live events whose score is the time at which they were forgotten."""


class RecentEvents:
    def __init__(self, keys: Keys, endpoint: Endpoint) -> None:
        self._keys, self._endpoint = keys, endpoint

    def record(self, user: str, events: Iterable[Mapping[str, Any]]) -> Commands[int]:
        if isinstance(events, Mapping):
            raise TypeError("record takes a list of events.")
        arguments: list[str | bytes | int] = []
        for number, given in enumerate(events):
            try:
                event = checked(given)
                arguments += [event["timestamp"], str(event.get("surface", "")), pack_live(event)]
            except ValueError as error:
                raise ValueError(f"events[{number}]: {error}.") from None
        name = digest(canonical_user(user))
        keys = [self._keys.live_terms(name[0]), self._keys.live(name)]
        match (yield [script("record", keys, *arguments)])[0]:
            case [b"surface", number]:
                raise ValueError(f"events[{number}]: surface is not under [surfaces] in longhist.toml.")
            case [b"future", number]:
                raise ValueError(f"events[{number}]: timestamp is over a day in the future, by Redis's clock.")
            case int(added):
                return added
        raise self._unavailable()

    def read_beside(self, user: str, lookup: Steps[T]) -> Commands[tuple[T, Events]]:
        """The events travel in the first round trip of `lookup`, which also notices an old snapshot."""
        name = digest(canonical_user(user))
        keys = [*next(lookup), self._keys.seed(name), self._keys.seeding(name[0], "covered")]
        # `publish` writes a seed, and then removes the live events that it holds. Read in this order, none is missed.
        read_live: Command = ("ZRANGE", self._keys.live(name), 0, -1)
        if self._endpoint.clustered:
            live, *values, seed, covered = yield [read_live, *_gets(keys)]
        else:
            live, (*values, seed, covered) = yield [read_live, ("MGET", *keys)]
        events = self._events(name, live, seed, covered)
        try:
            while True:
                request = lookup.send(values)
                values = yield request if isinstance(request, str) else _gets(request)
        except StopIteration as done:
            return done.value, events

    def _events(self, user: bytes, live: list[bytes], seed: bytes | None, covered: bytes | None) -> Events:
        if covered is None:
            raise self._unavailable()
        timelines_version, seeded = unpack_seed(seed, self._keys.seed(user)) if seed else (0, {})
        if timelines_version < int(covered):  # a later seeding of everyone found no events for this user
            seeded = {}
        return Events(seeded, unpack_live([member for member in live if member != ERASED], self._keys.live(user)))

    def _unavailable(self) -> RecentEventsUnavailableError:
        return RecentEventsUnavailableError(
            f'Redis holds no recent events under the name "{self._keys.name}": they are switched off, or were lost. '
            "With `recent_events = true` under [redis], `longhist publish` seeds them."
        )


def _gets(keys: Iterable[str]) -> list[Command]:
    return [("GET", key) for key in keys]

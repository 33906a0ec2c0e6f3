"""How a read is answered, with no I/O: each step yields the keys that it wants and is sent their values.

The blocking and the asyncio reader both drive these.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from longhist.featurestore.errors import VersionUnavailableError
from longhist.featurestore.keys import Keys, digest
from longhist.featurestore.record import to_time, unpack, widen
from longhist.featurestore.state import State, parse_state
from longhist.featurestore.users import canonical_user

T = TypeVar("T")
Steps = Generator[list[str], list[bytes | None], T]

USERS_PER_TRIP = 1000
REBUILD = "`longhist publish` rebuilds it."


@dataclass(eq=False, slots=True)
class UserVector:
    """A user's history before `cutoff`, as `model_version` encoded it."""

    vector: NDArray[np.float32]
    model_version: str
    cutoff: datetime
    last_event_at: datetime

    @property
    def age(self) -> timedelta:
        return datetime.now(UTC) - self.cutoff


class Lookup:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._last_live: str | None = None

    def live_version(self) -> Steps[str]:
        (state,) = yield [self._keys.state(0)]
        return self._live(state)

    def vectors(self, users: Iterable[str], version: str | None) -> Steps[list[UserVector | None]]:
        if isinstance(users, str):
            raise TypeError("get_many takes a list of users. For one, use get.")
        digests = [digest(canonical_user(user)) for user in users]
        found: list[UserVector | None] = []
        for start in range(0, len(digests), USERS_PER_TRIP):
            version, batch = yield from self._batch(digests[start : start + USERS_PER_TRIP], version)
            found += batch
        return found

    def _batch(self, users: list[bytes], asked: str | None) -> Steps[tuple[str, list[UserVector | None]]]:
        keys, home = self._keys, users[0][0]
        version = asked if asked is not None else self._last_live or (yield from self.live_version())
        names = [keys.record(version, user) for user in users]
        marks = [keys.state(home), keys.covered(version, home)]
        if asked is not None:
            state, covered, *records = yield marks + names
        else:
            # One copy of the state says which version is live, so that it changes in one step.
            first_state, state, covered, *records = yield [keys.state(0), *marks, *names]
            if (live := self._live(first_state)) != version:
                return (yield from self._batch(users, live))
        self._require_complete(state, version)

        # A missing record means "no history" only where nothing can have been lost or have expired.
        if None in records:
            missed = {user[0] for user, record in zip(users, records, strict=True) if record is None}
            others = [keys.covered(version, partition) for partition in missed - {home}]
            if (home in missed and covered is None) or (others and None in (yield others)):
                raise VersionUnavailableError(
                    f"Redis has lost vectors of model version {version}, or they have expired, "
                    f"so a user with none may not be new. {REBUILD}"
                )
        return version, _decode(records, names, version)

    def _state(self, state: bytes | None) -> State:
        if state is None:
            raise VersionUnavailableError(
                f'Redis holds nothing under the name "{self._keys.name}": '
                f"no model has been promoted, or it was emptied and {REBUILD}"
            )
        return parse_state(state)

    def _live(self, state: bytes | None) -> str:
        self._last_live = live = self._state(state).live
        if live is None:
            raise VersionUnavailableError("No model version is live. Run `longhist promote VERSION`.")
        return live

    def _require_complete(self, text: bytes | None, version: str) -> None:
        state = self._state(text)
        if version in state.complete:
            return
        if version in state.served:
            raise VersionUnavailableError(
                f"Model version {version} is not yet published in full. Unless that is under way, {REBUILD}"
            )
        raise VersionUnavailableError(
            f"Model version {version} is not served: it was retired, or never promoted. "
            f"Served: {', '.join(sorted(state.served)) or 'none'}."
        )


def _decode(records: list[bytes | None], names: list[str], version: str) -> list[UserVector | None]:
    found: list[UserVector | None] = [None] * len(records)
    for index, record in enumerate(records):
        if record is not None:
            _, cutoff, _, last_event_at, _, halves = unpack(record, names[index])
            if halves:
                found[index] = UserVector(widen(halves), version, to_time(cutoff), to_time(last_event_at))
    return found

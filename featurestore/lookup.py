"""How a read is answered, with no I/O, so that the blocking and the asyncio reader can share it.

A step yields a list of keys and is sent their values, or yields one key and is sent the `ServerInfo` of its server.
"""

import logging
import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from longhist.featurestore.connection import Endpoint
from longhist.featurestore.errors import VersionUnavailableError
from longhist.featurestore.keys import Keys, digest
from longhist.featurestore.record import to_time, unpack, widen
from longhist.featurestore.server import Incident, Stamp
from longhist.featurestore.state import State, parse_state
from longhist.featurestore.users import canonical_user

log = logging.getLogger(__name__)

T = TypeVar("T")
Steps = Generator[list[str] | str, Any, T]

USERS_PER_TRIP = 1000
RECHECK_SECONDS = 1.0
CHECKS_KEPT = 1024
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


class ServerCheck(NamedTuple):
    generation: int  # of the connection
    at: float
    incident: Incident | None = None
    can_evict: bool = False


class Lookup:
    def __init__(self, keys: Keys, endpoint: Endpoint) -> None:
        self._keys, self._endpoint = keys, endpoint
        self._last_live: str | None = None
        self._checks: dict[bytes, ServerCheck] = {}  # by stamp, of which each server has its own
        self._may_ask = True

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
        wanted, others = [keys.state(home), keys.covered(version, home), *names], []
        if self._endpoint.clustered:  # each partition may be on a server of its own
            others = list({user[0] for user in users} - {home})
            wanted += [keys.covered(version, partition) for partition in others]
        if asked is not None:
            state, covered, *values = yield wanted
        else:
            # One copy of the state says which version is live, so that it changes in one step.
            first_state, state, covered, *values = yield [keys.state(0), *wanted]
            if (live := self._live(first_state)) != version:
                return (yield from self._batch(users, live))
        self._require_complete(state, version)
        records, check = values[: len(users)], self._checks.get(covered)
        is_trusted = check and check.generation == self._endpoint.generation and check.incident is None
        if others or not is_trusted or None in records:
            stamps = dict(zip([home, *others], [covered, *values[len(users) :]], strict=True))
            missed = {user[0] for user, record in zip(users, records, strict=True) if record is None}
            yield from self._require_coverage(version, stamps, missed)
        return version, _decode(records, names, version)

    def _require_coverage(self, version: str, stamps: dict[int, bytes | None], missed: set[int]) -> Steps[None]:
        """A missing record means "no history" only where nothing can have been lost or have expired.

        `stamps` has the `covered` value of each partition read so far, and `missed` the partitions with a miss.
        """
        if unread := list(missed - stamps.keys()):
            stamps.update(zip(unread, (yield [self._keys.covered(version, p) for p in unread]), strict=True))
        with_a_miss = {stamps[partition] for partition in missed}
        if None in with_a_miss:
            raise VersionUnavailableError(
                f"Redis has lost vectors of model version {version}, or they have expired, "
                f"so a user with none may not be new. {REBUILD}"
            )
        for stamp, partition in {stamp: partition for partition, stamp in stamps.items() if stamp}.items():
            yield from self._require_no_loss(stamp, version, partition, stamp in with_a_miss)

    def _require_no_loss(self, stamp: bytes, version: str, partition: int, has_miss: bool) -> Steps[None]:
        """A restart closes every connection, and an eviction shows only as a miss: other reads need no new check."""
        check = self._checks.get(stamp)
        if (
            check is None
            or check.generation != self._endpoint.generation
            or (has_miss and check.can_evict and check.incident is not Incident.EVICTED)
            or ((has_miss or check.incident is Incident.RESTARTED) and time.monotonic() - check.at > RECHECK_SECONDS)
        ):
            if len(self._checks) >= CHECKS_KEPT:
                self._checks.clear()
            check = self._checks[stamp] = yield from self._check_server(stamp, self._keys.covered(version, partition))
        if check.incident is Incident.RESTARTED:
            raise VersionUnavailableError(
                f"Redis restarted from a snapshot, which may hold erased users and lack new ones. {REBUILD}"
            )
        if check.incident is Incident.EVICTED and has_miss:
            raise VersionUnavailableError(
                "Redis has evicted keys, so a user with no vector may not be new. "
                f"Set its maxmemory-policy to noeviction; then {REBUILD}"
            )

    def _check_server(self, stamp: bytes, key: str) -> Steps[ServerCheck]:
        check = ServerCheck(self._endpoint.generation, time.monotonic())
        if not self._may_ask or (then := Stamp.parse(stamp)) is None:
            return check
        if (server := (yield key)) is None:
            log.warning("Give this Redis user +info. Without it, reads cannot notice an eviction or an old snapshot.")
            self._may_ask = False
            return check
        return check._replace(incident=server.incident_since(then), can_evict=server.evicting_policy is not None)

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

"""The jobs' client: it announces what is served, writes and erases records, and deletes retired versions."""

import contextlib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from numpy.typing import ArrayLike

from longhist.featurestore.claim import Claim
from longhist.featurestore.clicks import ClickQueue
from longhist.featurestore.connection import Connection
from longhist.featurestore.errors import DamagedRecordError, VersionUnavailableError
from longhist.featurestore.keys import PARTITIONS, Digests, Keys, checked_name, digest_rows
from longhist.featurestore.origin import OriginLog
from longhist.featurestore.publication import Outcome, Publication, VersionWriter
from longhist.featurestore.record import HALF, HEADER, Record, to_time
from longhist.featurestore.scripts import script
from longhist.featurestore.seeding import RecentWriter
from longhist.featurestore.server import Incident, Stamp
from longhist.featurestore.state import Served, State, parse_state

KEYS_PER_TRIP = 4096


@dataclass(frozen=True)
class Memory:
    """`free` is what can be added before the first primary is full: at its maxmemory, or else out of RAM."""

    used: int
    free: int | None
    evicting_policy: str | None


def bytes_per_record(width: int) -> int:
    """What one vector costs Redis, with its key and expiry."""
    size = HEADER.size + width * HALF.itemsize + 6
    size_class = max(16, 1 << (size - 1).bit_length() - 3)  # jemalloc has four sizes to each doubling
    return -(-size // size_class) * size_class + 200


class StoreWriter:
    """`warehouse` is an id that the first `announce` ties to `name`. Any other warehouse is then refused."""

    def __init__(
        self,
        url: str,
        *,
        warehouse: str,
        name: str = "longhist",
        expiry: timedelta = timedelta(days=28),
        patience: timedelta = timedelta(minutes=2),
    ) -> None:
        if expiry < timedelta(milliseconds=1):
            raise ValueError(f"The expiry must be positive, not {expiry}.")
        self._connection = Connection(url, timeout=10, patience=patience.total_seconds())
        self._keys = Keys(name)
        self._claim = Claim(self._connection, self._keys, warehouse, expiry)
        self._state_keys = [self._keys.state(partition) for partition in PARTITIONS]
        self.expiry = expiry
        self.clicks = ClickQueue(self._connection, self._keys)
        self.recent = RecentWriter(self._claim)
        self.origin = OriginLog(self._connection, self._keys)

    def now(self) -> datetime:
        """Redis's clock, which is the one that the lag is measured by."""
        return to_time(self._connection.run([script("now", self._state_keys[:1], even_when_full=True)])[0])

    def state(self) -> State | None:
        """The newest announcement that Redis holds. It raises if that is another warehouse's."""
        return max(filter(None, self._states()), key=lambda state: state.sequence, default=None)

    def announce(self, sequence: int, served: Mapping[str, Served], live: str | None) -> bool:
        """Serve these versions and no others, unless Redis has had a higher `sequence`: then return False."""
        if live is not None and live not in served:
            raise ValueError(f"Model version {live} cannot be live without being served.")
        for version, terms in served.items():
            if terms.lag < timedelta(0) or terms.width < 1:
                raise ValueError(f"Model version {checked_name(version)} cannot be served with {terms}.")
        new = State(self._claim.warehouse, sequence, {checked_name(v): terms for v, terms in served.items()}, live)
        held = [(state.sequence, state.served, state.live) if state else None for state in self._states()]
        if any(state and state[0] > sequence for state in held):
            return False
        text, behind = new.to_json(), [p for p in PARTITIONS if held[p] != (sequence, new.served, live)]
        scripts = [self._claim.script("announce", partition, [], text, even_when_full=True) for partition in behind]
        # Partition 0 goes first: it settles a race for the name, and must not name a live version that others dropped.
        return all(self._claim.run(scripts[:1])) and all(self._claim.run(scripts[1:]))

    def update(self, version: str) -> VersionWriter:
        """A writer for some of a served version's users."""
        return VersionWriter(self._claim, version, self._served(version).width)

    def begin(self, version: str, shard: tuple[int, int] = (0, 1)) -> Publication:
        """A writer for all of them, or for shard I of N. If the version is readable, it stays so throughout."""
        return Publication(self._claim, version, self._served(version).width, shard)

    def is_complete(self, version: str) -> bool:
        """Whether every `get` can be answered. If not, the version needs a full publication."""
        covered = self._connection.fetch([self._keys.covered(version, partition) for partition in PARTITIONS])
        if None in covered or not all(state and version in state.complete for state in self._states()):
            return False
        return not self.incidents(version) & {Incident.RESTARTED, Incident.EVICTED}

    def incidents(self, version: str) -> set[Incident]:
        """What has happened to Redis's servers since the version's last full publication began."""
        pairs = zip(self._connection.servers(self._state_keys), self._stamps(version), strict=True)
        return {incident for server, stamp in pairs if stamp and (incident := server.incident_since(stamp))}

    def published_at(self, version: str) -> datetime | None:
        """When the version's last full publication began, or its oldest shard."""
        return min((to_time(stamp.time) for stamp in self._stamps(version) if stamp), default=None)

    def oldest_shard(self, version: str, count: int) -> int:
        """Of `count` shards, the first that has never finished a publication, or else the one that did longest ago."""
        texts = self._connection.fetch([self._keys.shards(version, partition, count) for partition in PARTITIONS])
        finished = [json.loads(text or "{}") for text in set(texts)]

        def began(shard: int) -> int:
            stamps = (Stamp.parse(stamps.get(str(shard), "").encode()) for stamps in finished)
            return min(stamp.time if stamp else 0 for stamp in stamps)

        return min(range(count), key=began)

    def erase(self, digests: Digests, erased_at: ArrayLike) -> None:
        """Hide users' history up to a time, in microseconds, in every served version and in recent events."""
        self.recent.erase(digests, erased_at)
        state = self.state()
        for version, terms in state.served.items() if state else ():
            with contextlib.suppress(VersionUnavailableError):  # retired just now, and so no longer readable
                if Outcome.NEWER_FORMAT in VersionWriter(self._claim, version, terms.width).erase(digests, erased_at):
                    raise self._claim.error_for(b"newer")

    def records(self, version: str, digests: Digests) -> list[Record | DamagedRecordError | None]:
        """What Redis holds for each user, tombstones included, whether or not the version is readable."""
        names = self._keys.records(version, digest_rows(digests))
        found: list[Record | DamagedRecordError | None] = []
        for start in range(0, len(names), KEYS_PER_TRIP):
            batch = names[start : start + KEYS_PER_TRIP]
            for name, value in zip(batch, self._connection.fetch(batch), strict=True):
                try:
                    found.append(None if value is None else Record.from_bytes(value, name))
                except DamagedRecordError as error:
                    found.append(error)
        return found

    def delete(self, version: str) -> int:
        """Delete the keys of a version that is no longer served, and return their number."""
        deleted, listed = 0, self._connection.scan(self._keys.pattern(version))
        while batch := list(itertools.islice(listed, KEYS_PER_TRIP)):
            groups = defaultdict(list)
            for key in batch:
                groups[self._keys.partition_of(key)].append(key)
            scripts = [self._claim.script("delete", *group, version, even_when_full=True) for group in groups.items()]
            deleted += sum(self._claim.run(scripts, version))
        return deleted

    def delete_all(self) -> None:
        """Delete the keys of every partition, which leaves the pending clicks, the origin and the erasures."""
        self._states()  # raises if they are another warehouse's
        # The states go first: from then on reads raise, and publications under way fail.
        self._connection.run([("UNLINK", key) for key in self._state_keys])
        listed = self._connection.scan(self._keys.pattern())
        while batch := list(itertools.islice(listed, KEYS_PER_TRIP)):
            self._connection.run([("UNLINK", key) for key in batch])

    def memory(self) -> Memory:
        partitions = Counter(self._connection.servers(self._state_keys))
        room = [
            max(0, server.memory_limit - server.used_memory) * len(PARTITIONS) // held
            for server, held in partitions.items()
            if server.memory_limit
        ]
        evicting = min(filter(None, (server.evicting_policy for server in partitions)), default=None)
        return Memory(sum(server.used_memory for server in partitions), min(room, default=None), evicting)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _states(self) -> list[State | None]:
        states: list[State | None] = []
        for text in self._connection.fetch(self._state_keys):
            try:
                states.append(None if text is None else parse_state(text))
            except DamagedRecordError:
                states.append(None)
        if any(state and state.warehouse != self._claim.warehouse for state in states):
            raise self._claim.error_for(b"foreign")
        return states

    def _stamps(self, version: str) -> list[Stamp | None]:
        keys = [self._keys.covered(version, partition) for partition in PARTITIONS]
        return [Stamp.parse(text) if text else None for text in self._connection.fetch(keys)]

    def _served(self, version: str) -> Served:
        state = self.state()
        if state is None or version not in state.served:
            raise self._claim.error_for(b"retired" if state else b"emptied", version)
        return state.served[version]

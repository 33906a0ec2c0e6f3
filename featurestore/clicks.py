"""Users who clicked and wait for a refresh. This is the only place in Redis that holds their ids."""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from longhist.featurestore.connection import AsyncConnection, Command, Connection
from longhist.featurestore.errors import StoreError
from longhist.featurestore.keys import Keys
from longhist.featurestore.scripts import script
from longhist.featurestore.users import canonical_user

USERS_PER_COMMAND = 500
MILLISECOND = timedelta(milliseconds=1)


@dataclass(frozen=True)
class Backlog:
    users: int
    oldest: timedelta | None


def click(keys: Keys, user: str) -> Command:
    return script("click", [keys.clicks("pending"), keys.clicks("marks")], canonical_user(user))


class ClickQueue:
    """The refresh's side of the queue: `take` users, refresh them, then `settle` them. Until then they stay."""

    def __init__(self, connection: Connection, keys: Keys) -> None:
        self._connection = connection
        self._pending, self._marks, self._lease = map(keys.clicks, ("pending", "marks", "lease"))

    def backlog(self) -> Backlog:
        users, first = self._connection.run([("ZCARD", self._pending), ("ZRANGE", self._pending, 0, 0, "WITHSCORES")])
        if not first:
            return Backlog(users, None)
        now = self._connection.call(*script("now", [self._pending], even_when_full=True))
        return Backlog(users, timedelta(microseconds=max(0, now - float(first[1]))))

    def take(self, limit: int = 100_000) -> dict[str, bytes]:
        """The users who have waited longest, each with a number that their next click raises. Nobody is removed."""
        users = self._connection.run([("ZRANGE", self._pending, "-inf", "+inf", "BYSCORE", "LIMIT", 0, limit)])[0]
        starts = range(0, len(users), USERS_PER_COMMAND)
        replies = self._connection.run([("HMGET", self._marks, *users[at : at + USERS_PER_COMMAND]) for at in starts])
        marks = itertools.chain.from_iterable(replies)
        return {user.decode(): mark or b"" for user, mark in zip(users, marks, strict=True)}

    def settle(self, taken: Mapping[str, bytes]) -> int:
        """Remove handled users, except those who have clicked again since `take`. Returns how many left."""
        pairs = [part for pair in taken.items() for part in pair]
        size, keys = 2 * USERS_PER_COMMAND, [self._pending, self._marks]
        batches = [pairs[at : at + size] for at in range(0, len(pairs), size)]
        return sum(self._connection.run([script("settle", keys, *batch, even_when_full=True) for batch in batches]))

    def discard(self, users: Iterable[str]) -> int:
        """Remove users whatever they clicked, as an erasure must."""
        return self.settle(dict.fromkeys(users, b"*"))

    @contextlib.contextmanager
    def lease(self, ttl: timedelta = timedelta(seconds=15)) -> Iterator[None]:
        """Stop the trigger from starting runs while this one lasts. It is not a lock: two refreshes at once are safe.

        A run that succeeds releases the lease. After a failure it is left to expire, which spaces out the retries.
        """
        holder, ended = secrets.token_hex(8), threading.Event()

        def hold(milliseconds: int) -> None:
            self._connection.run([script("hold", [self._lease], holder, milliseconds, even_when_full=True)])

        def keep_holding() -> None:
            while not ended.wait(ttl.total_seconds() / 3):
                with contextlib.suppress(StoreError):  # the refresh will meet the same failure, and report it
                    hold(ttl // MILLISECOND)

        hold(ttl // MILLISECOND)
        heartbeat = threading.Thread(target=keep_holding, daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            ended.set()
            heartbeat.join()
        hold(0)


class ClickWatch:
    """The trigger's side of the queue, for asyncio."""

    def __init__(self, url: str, *, name: str = "longhist") -> None:
        self._connection = AsyncConnection(url, timeout=5)
        self._keys = Keys(name)

    async def take_lease(self, ttl: timedelta = timedelta(seconds=60)) -> int:
        """If users are pending and the lease is free, take it and return their number: start a run. Otherwise 0.

        The run takes the lease over. If none has started within `ttl`, the lease is free again.
        """
        keys = [self._keys.clicks("pending"), self._keys.clicks("lease")]
        return int(await self._connection.call(*script("wake", keys, ttl // MILLISECOND)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.close()

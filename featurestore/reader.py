"""The ranker's client, blocking or for asyncio."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from longhist.featurestore.clicks import click
from longhist.featurestore.connection import AsyncConnection, Connection
from longhist.featurestore.events import Event
from longhist.featurestore.keys import Keys
from longhist.featurestore.lookup import Lookup, Steps, UserVector
from longhist.featurestore.recent import Commands, RecentEvents

T = TypeVar("T")
TIMEOUT = 0.5


class VectorStore:
    """Reads users' vectors. Threads may share one.

    `None` always means that the user has no history. Whenever Redis cannot vouch for that, in an outage or after it
    was emptied, a `StoreError` is raised instead.
    """

    def __init__(self, connection: Connection, keys: Keys) -> None:
        self._connection, self._keys, self._lookup = connection, keys, Lookup(keys, connection)
        self._recent = RecentEvents(keys, connection)

    @classmethod
    def from_url(cls, url: str, name: str = "longhist", *, timeout: float = TIMEOUT) -> Self:
        """`name` is the config's. It connects on first use, and waits `timeout` seconds for a connection or a reply."""
        return cls(Connection(url, timeout), Keys(name))

    def get(self, user: str, model_version: str | None = None) -> UserVector | None:
        """The vector of a user such as `puid:42`, by default from the live version, in one round trip."""
        return self._drive(self._lookup.vectors([user], model_version), self._connection.fetch)[0]

    def get_many(self, users: Iterable[str], model_version: str | None = None) -> list[UserVector | None]:
        """The same for each user, in their order, and all from one version."""
        return self._drive(self._lookup.vectors(users, model_version), self._connection.fetch)

    def live_version(self) -> str:
        """When this changes, load that version's weights."""
        return self._drive(self._lookup.live_version(), self._connection.fetch)

    def notify_click(self, user: str) -> None:
        """Ask for the user's vector to be refreshed, in one round trip."""
        self._connection.call(*click(self._keys, user))

    def record(self, user: str, events: Iterable[Mapping[str, Any]]) -> int:
        """Add live events and clicks in one round trip, all or none. Returns how many Redis did not hold as given."""
        return self._drive(self._recent.record(user, events), self._connection.run)

    def recent(self, user: str) -> list[Event]:
        """What `Scorer.score` takes as `recent_events`: the newest in the timelines, and then the live ones."""
        return list(self.get_with_recent(user)[1])

    def get_with_recent(self, user: str, model_version: str | None = None) -> tuple[UserVector | None, Sequence[Event]]:
        """`get` and `recent`, in one round trip. The events are read-only, in the form that is quickest to score."""
        steps = self._recent.read_beside(user, self._lookup.vectors([user], model_version))
        (found,), events = self._drive(steps, self._connection.run)
        return found, events

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drive(self, steps: Steps[T] | Commands[T], send: Callable[[Any], Any]) -> T:
        """`send` answers a list of keys or of commands. One key asks about the server that holds it."""
        try:
            request = next(steps)
            while True:
                request = steps.send(self._connection.server(request) if isinstance(request, str) else send(request))
        except StopIteration as done:
            answer: T = done.value
            return answer


class AsyncVectorStore:
    """`VectorStore` for asyncio. Tasks of one event loop may share one."""

    def __init__(self, connection: AsyncConnection, keys: Keys) -> None:
        self._connection, self._keys, self._lookup = connection, keys, Lookup(keys, connection)
        self._recent = RecentEvents(keys, connection)

    @classmethod
    def from_url(cls, url: str, name: str = "longhist", *, timeout: float = TIMEOUT) -> Self:
        return cls(AsyncConnection(url, timeout), Keys(name))

    async def get(self, user: str, model_version: str | None = None) -> UserVector | None:
        return (await self._drive(self._lookup.vectors([user], model_version), self._connection.fetch))[0]

    async def get_many(self, users: Iterable[str], model_version: str | None = None) -> list[UserVector | None]:
        return await self._drive(self._lookup.vectors(users, model_version), self._connection.fetch)

    async def live_version(self) -> str:
        return await self._drive(self._lookup.live_version(), self._connection.fetch)

    async def notify_click(self, user: str) -> None:
        await self._connection.call(*click(self._keys, user))

    async def record(self, user: str, events: Iterable[Mapping[str, Any]]) -> int:
        return await self._drive(self._recent.record(user, events), self._connection.run)

    async def recent(self, user: str) -> list[Event]:
        return list((await self.get_with_recent(user))[1])

    async def get_with_recent(
        self, user: str, model_version: str | None = None
    ) -> tuple[UserVector | None, Sequence[Event]]:
        steps = self._recent.read_beside(user, self._lookup.vectors([user], model_version))
        (found,), events = await self._drive(steps, self._connection.run)
        return found, events

    async def close(self) -> None:
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _drive(self, steps: Steps[T] | Commands[T], send: Callable[[Any], Any]) -> T:
        try:
            request = next(steps)
            while True:
                reply = self._connection.server(request) if isinstance(request, str) else send(request)
                request = steps.send(await reply)
        except StopIteration as done:
            answer: T = done.value
            return answer

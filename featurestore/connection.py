"""One way to talk to Redis, whatever its topology, and one family of errors."""

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from longhist.featurestore.address import Address
from longhist.featurestore.server import INFO_SECTIONS, ServerInfo

Command = tuple[str | bytes | int, ...]


class Endpoint:
    """What the blocking and the asyncio connection share. Neither connects until it is used."""

    _for_asyncio = False

    def __init__(self, url: str, timeout: float) -> None:
        # redis-py takes 0.2 s to import, which DAG files and jobs that only name users by digest need not pay.
        from longhist.featurestore import clients

        self.address = Address.parse(url)
        self.clustered = self.address.topology == "cluster"
        self._connect = partial(clients.connect, self.address, timeout, self._count, for_asyncio=self._for_asyncio)
        self._explain = partial(clients.explain, self.address)
        self._failures, self._transient = clients.FAILURES, clients.TRANSIENT
        self._read_only, self._not_permitted = clients.READ_ONLY, clients.NOT_PERMITTED
        self._opened: Any = None
        self._numbers = itertools.count(1)
        self.generation = 0  # changes with every new connection, behind which there may be another server

    def _count(self) -> None:
        self.generation = next(self._numbers)

    @property
    def _client(self) -> Any:
        # No lock: in an outage, threads would queue behind each other's timeouts.
        if (client := self._opened) is None:
            client = self._opened = self._connect()
        return client

    def _clients_to_close(self) -> list[Any]:
        client, self._opened = self._opened, None
        if client is None:
            return []
        is_managed = self.address.topology == "sentinel"
        return [client, *(client.connection_pool.sentinel_manager.sentinels if is_managed else ())]

    def _met_a_replica(self, replies: Sequence[Any]) -> bool:
        """After a failover behind one address, only a new connection reaches the primary. redis-py sees to that for a
        single command, but not for a pipeline.
        """
        return not self.clustered and any(isinstance(reply, self._read_only) for reply in replies)

    def _route_to(self, key: str) -> dict[str, Any]:
        """Options that send a command with no key to the server that holds `key`."""
        return {"target_nodes": self._client.get_node_from_key(key)} if self.clustered else {}

    @staticmethod
    def _queue(client: Any, commands: Sequence[Command]) -> Any:
        pipeline = client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return pipeline

    def _answers(self, replies: list[Any]) -> list[Any]:
        for reply in replies:
            if isinstance(reply, Exception):
                raise self._explain(reply) from None
        return replies


class Connection(Endpoint):
    """With `patience`, it waits that many seconds for a failover to end or for a slot to move, and sends again."""

    def __init__(self, url: str, timeout: float, patience: float = 0) -> None:
        super().__init__(url, timeout)
        self._patience = 0 if self.address.topology == "single" else patience
        self._has_answered = False

    def call(self, *command: str | bytes | int, **options: object) -> Any:
        try:
            return self._client.execute_command(*command, **options)
        except self._failures as error:
            raise self._explain(error) from None

    def fetch(self, keys: Sequence[str]) -> list[bytes | None]:
        """The values of some keys, in one round trip."""
        if self.clustered or self._patience:
            # While a slot moves, a cluster refuses MGET for keys that are split between two nodes. It answers GET.
            return self.run([("GET", key) for key in keys])
        values: list[bytes | None] = self.call("MGET", *keys)
        return values

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The replies to some commands, in one round trip. With patience, each must be safe to repeat."""
        replies = self._attempt(commands)
        if self._met_a_replica(replies):
            self._client.connection_pool.disconnect(inuse_connections=False)
            replies = self._attempt(commands)
        deadline = time.monotonic() + self._patience
        while waiting := [index for index, reply in enumerate(replies) if isinstance(reply, self._transient)]:
            if not self._has_answered or time.monotonic() >= deadline:
                break
            time.sleep(0.2)
            for index, reply in zip(waiting, self._attempt([commands[index] for index in waiting]), strict=True):
                replies[index] = reply
        self._answers(replies)
        self._has_answered = True
        return replies

    def server(self, key: str) -> ServerInfo | None:
        """The server that holds a key which has just been read; None if this user may not ask."""
        try:
            return ServerInfo.parse(self._client.execute_command("INFO", *INFO_SECTIONS, **self._route_to(key)))
        except self._not_permitted:
            return None
        except self._failures as error:
            raise self._explain(error) from None

    def servers(self, keys: Sequence[str]) -> list[ServerInfo]:
        """The server that holds each key. Each server is asked once."""
        self.fetch(keys)  # which waits out a failover, and learns where a cluster's slots are now
        nodes = [self._client.get_node_from_key(key).name if self.clustered else "" for key in keys]
        answers = {
            node: ServerInfo.parse(self.call("INFO", *INFO_SECTIONS, **self._route_to(key)))
            for node, key in dict(zip(nodes, keys, strict=True)).items()
        }
        return [answers[node] for node in nodes]

    def scan(self, pattern: str) -> Iterator[bytes]:
        try:
            yield from self._client.scan_iter(pattern, count=2000)
        except self._failures as error:
            raise self._explain(error) from None

    def close(self) -> None:
        """Drop the connections. The next command finds the primaries anew."""
        for client in self._clients_to_close():
            client.close()

    def _attempt(self, commands: Sequence[Command]) -> list[Any]:
        try:
            return list(self._queue(self._client, commands).execute(raise_on_error=False))
        except self._failures as error:
            return [error] * len(commands)


class AsyncConnection(Endpoint):
    _for_asyncio = True

    async def call(self, *command: str | bytes | int) -> Any:
        try:
            return await self._client.execute_command(*command)
        except self._failures as error:
            raise self._explain(error) from None

    async def fetch(self, keys: Sequence[str]) -> list[bytes | None]:
        if not self.clustered:
            values: list[bytes | None] = await self.call("MGET", *keys)
            return values
        return await self.run([("GET", key) for key in keys])

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        try:
            replies = await self._queue(self._client, commands).execute(raise_on_error=False)
            if self._met_a_replica(replies):
                await self._client.connection_pool.disconnect(inuse_connections=False)
                replies = await self._queue(self._client, commands).execute(raise_on_error=False)
            return self._answers(replies)
        except self._failures as error:
            raise self._explain(error) from None

    async def server(self, key: str) -> ServerInfo | None:
        try:
            return ServerInfo.parse(await self._client.execute_command("INFO", *INFO_SECTIONS, **self._route_to(key)))
        except self._not_permitted:
            return None
        except self._failures as error:
            raise self._explain(error) from None

    async def close(self) -> None:
        for client in self._clients_to_close():
            await client.aclose()

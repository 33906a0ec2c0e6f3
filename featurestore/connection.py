"""One way to talk to Redis, whatever its topology, and one family of errors."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import redis
import redis.asyncio
from redis import exceptions
from redis.backoff import NoBackoff

from longhist.featurestore.address import Address
from longhist.featurestore.errors import RedisUnavailableError

Command = tuple[str | bytes | int, ...]

FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
# What a failover or a moving slot looks like while it lasts.
PASSING = (
    *(exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError, exceptions.ClusterError),
    *(exceptions.TryAgainError, exceptions.AskError, exceptions.RedisClusterException),
)
DIAGNOSES: dict[type[Exception] | tuple[type[Exception], ...], str] = {
    exceptions.AuthenticationError: "refuses the user or the password in the URL",
    exceptions.NoPermissionError: "does not let this user do that; docs/redis.md lists the permissions needed",
    exceptions.OutOfMemoryError: "is at its maxmemory; give it more, or retire a model version",
    exceptions.ReadOnlyError: "is a read-only replica; name the primary, or use redis+sentinel://",
    (exceptions.MovedError, exceptions.ClusterCrossSlotError): "is a node of a cluster; use redis+cluster://",
    exceptions.TimeoutError: "did not answer in time",
    (exceptions.ConnectionError, exceptions.RedisClusterException, OSError): "cannot be reached",
}


class Endpoint:
    """What the blocking and the asyncio connection share. Neither connects until it is used."""

    def __init__(self, url: str, timeout: float) -> None:
        self.address = Address.parse(url)
        self.clustered = self.address.topology == "cluster"
        self._timeout = timeout

    def failure(self, error: Exception) -> RedisUnavailableError:
        diagnosis = next((text for kind, text in DIAGNOSES.items() if isinstance(error, kind)), "failed")
        detail = self.address.without_secrets(str(error)).rstrip(".")
        return RedisUnavailableError(f"Redis at {self.address.shown} {diagnosis} ({detail}).")

    def _connect(self, library: Any) -> Any:
        """A client from `redis` or `redis.asyncio`, whose classes take the same arguments."""
        hosts = self.address.hosts
        options = {"socket_timeout": self._timeout, "socket_connect_timeout": self._timeout, "max_connections": 10_000}
        options |= {"protocol": 2} | self.address.options
        sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        # A pooled connection may have been closed while idle, so that is tried again. A timeout is not.
        retry = library.retry.Retry(NoBackoff(), 1, (exceptions.ConnectionError,))
        if self.clustered:
            nodes = [library.cluster.ClusterNode(*host) for host in hosts]
            return library.RedisCluster(startup_nodes=nodes, retry=retry, require_full_coverage=False, **options)
        if self.address.topology == "sentinel":
            shared = {name: value for name, value in options.items() if name.startswith(("socket", "ssl", "protocol"))}
            sentinels = library.Sentinel(hosts, sentinel_kwargs=shared | sentinel_login)
            return sentinels.master_for(self.address.service, retry=retry, **options)
        where = {"host": hosts[0][0], "port": hosts[0][1]} if hosts else {}
        return library.Redis(retry=retry, **where, **options)

    @staticmethod
    def _queue(client: Any, commands: Sequence[Command]) -> Any:
        pipeline = client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return pipeline

    def _answers(self, replies: list[Any]) -> list[Any]:
        for reply in replies:
            if isinstance(reply, Exception):
                raise self.failure(reply) from None
        return replies


class Connection(Endpoint):
    """With `patience`, it waits that many seconds for a failover to end or for a slot to move, and sends again."""

    def __init__(self, url: str, timeout: float, patience: float = 0) -> None:
        super().__init__(url, timeout)
        self._patience = 0 if self.address.topology == "single" else patience
        self._has_answered = False

    @cached_property
    def _client(self) -> Any:
        return self._connect(redis)

    def call(self, *command: str | bytes | int, **options: object) -> Any:
        try:
            return self._client.execute_command(*command, **options)
        except FAILURES as error:
            raise self.failure(error) from None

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
        deadline = time.monotonic() + self._patience
        while waiting := [index for index, reply in enumerate(replies) if isinstance(reply, PASSING)]:
            if not self._has_answered or time.monotonic() >= deadline:
                break
            time.sleep(0.2)
            for index, reply in zip(waiting, self._attempt([commands[index] for index in waiting]), strict=True):
                replies[index] = reply
        self._answers(replies)
        self._has_answered = True
        return replies

    def memory(self, keys: Sequence[str]) -> list[dict[str, Any]]:
        """For each key, INFO MEMORY from the primary that holds it."""
        if not self.clustered:
            return [self.call("INFO", "memory")] * len(keys)
        self.fetch(keys)  # which also learns where their slots are now
        holders = [self._client.get_node_from_key(key) for key in keys]
        nodes = {node.name: node for node in holders}
        answers = {name: self.call("INFO", "memory", target_nodes=node) for name, node in nodes.items()}
        return [answers[node.name] | {"node": node.name} for node in holders]

    def scan(self, pattern: str) -> Iterator[bytes]:
        try:
            yield from self._client.scan_iter(pattern, count=2000)
        except FAILURES as error:
            raise self.failure(error) from None

    def close(self) -> None:
        """Drop the connections. The next command finds the primaries anew."""
        if client := vars(self).pop("_client", None):
            client.close()

    def _attempt(self, commands: Sequence[Command]) -> list[Any]:
        try:
            return list(self._queue(self._client, commands).execute(raise_on_error=False))
        except FAILURES as error:
            return [error] * len(commands)


class AsyncConnection(Endpoint):
    @cached_property
    def _client(self) -> Any:
        return self._connect(redis.asyncio)

    async def call(self, *command: str | bytes | int) -> Any:
        try:
            return await self._client.execute_command(*command)
        except FAILURES as error:
            raise self.failure(error) from None

    async def fetch(self, keys: Sequence[str]) -> list[bytes | None]:
        if not self.clustered:
            values: list[bytes | None] = await self.call("MGET", *keys)
            return values
        try:
            pipeline = self._queue(self._client, [("GET", key) for key in keys])
            return self._answers(await pipeline.execute(raise_on_error=False))
        except FAILURES as error:
            raise self.failure(error) from None

    async def close(self) -> None:
        if client := vars(self).pop("_client", None):
            await client.aclose()

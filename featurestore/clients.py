"""redis-py's clients for an address, and what their errors mean."""

from typing import Any

import redis
import redis.asyncio
from redis import exceptions
from redis.backoff import NoBackoff

from longhist.featurestore.address import Address
from longhist.featurestore.errors import RedisUnavailableError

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


def connect(address: Address, timeout: float, *, for_asyncio: bool) -> Any:
    library: Any = redis.asyncio if for_asyncio else redis  # their classes take the same arguments
    options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "max_connections": 10_000, "protocol": 2}
    options |= address.options
    sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    # A pooled connection may have been closed while idle, so that is tried again. A timeout is not.
    retry = library.retry.Retry(NoBackoff(), 1, (exceptions.ConnectionError,))
    if address.topology == "cluster":
        nodes = [library.cluster.ClusterNode(*host) for host in address.hosts]
        return library.RedisCluster(startup_nodes=nodes, retry=retry, require_full_coverage=False, **options)
    if address.topology == "sentinel":
        shared = {name: value for name, value in options.items() if name.startswith(("socket", "ssl", "protocol"))}
        sentinels = library.Sentinel(address.hosts, sentinel_kwargs=shared | sentinel_login)
        return sentinels.master_for(address.service, retry=retry, **options)
    where = {"host": address.hosts[0][0], "port": address.hosts[0][1]} if address.hosts else {}
    return library.Redis(retry=retry, **where, **options)


def explain(address: Address, error: Exception) -> RedisUnavailableError:
    diagnosis = next((text for kind, text in DIAGNOSES.items() if isinstance(error, kind)), "failed")
    detail = address.without_secrets(str(error)).rstrip(".")
    return RedisUnavailableError(f"Redis at {address.shown} {diagnosis} ({detail}).")

"""redis-py's clients for an address, and what their errors mean."""

from collections.abc import Callable
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis import exceptions
from redis.backoff import NoBackoff
from redis.credentials import CredentialProvider

from longhist.featurestore.address import Address
from longhist.featurestore.errors import RedisUnavailableError

FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
READ_ONLY, NOT_PERMITTED = exceptions.ReadOnlyError, exceptions.NoPermissionError
# The errors of a failover or a moving slot, which end by themselves.
TRANSIENT = (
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


class Login(CredentialProvider):
    """Asking for the login is the one hook that all of redis-py's clients call for each new connection."""

    def __init__(self, username: str | None, password: str | None, on_connect: Callable[[], None]) -> None:
        self._login = (username, password or "") if username else (password,) if password else ()
        self._on_connect = on_connect

    def get_credentials(self) -> Any:
        self._on_connect()
        return self._login

    async def get_credentials_async(self) -> Any:
        return self.get_credentials()


class Packer:
    """redis-py's own checks and encodes each argument in Python, before it calls hiredis, which does both again."""

    def pack(self, name: str, *arguments: str | bytes | int) -> list[bytes]:
        return [hiredis.pack_command((*name.split(), *arguments))]  # type: ignore[arg-type]


def connect(address: Address, timeout: float, on_connect: Callable[[], None], *, for_asyncio: bool) -> Any:
    library: Any = redis.asyncio if for_asyncio else redis  # their classes take the same arguments
    defaults = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "max_connections": 10_000, "protocol": 2}
    options: dict[str, Any] = defaults | address.options
    sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    options["credential_provider"] = Login(options.pop("username", None), options.pop("password", None), on_connect)
    # One retry, on a new connection: the old one may have been closed while idle, or lead to a demoted primary.
    retry = library.retry.Retry(NoBackoff(), 1, (exceptions.ConnectionError, exceptions.ReadOnlyError))
    if address.topology == "cluster":
        nodes = [library.cluster.ClusterNode(*host) for host in address.hosts]
        return library.RedisCluster(startup_nodes=nodes, retry=retry, require_full_coverage=False, **options)
    if address.topology == "sentinel":
        shared = {name: value for name, value in options.items() if name.startswith(("socket", "ssl", "protocol"))}
        sentinels = library.Sentinel(address.hosts, sentinel_kwargs=shared | sentinel_login)
        client = sentinels.master_for(address.service, retry=retry, **options)
    else:
        where = {"host": address.hosts[0][0], "port": address.hosts[0][1]} if address.hosts else {}
        client = library.Redis(retry=retry, **where, **options)
    if not for_asyncio:  # whose connections take no packer
        client.connection_pool.connection_kwargs["command_packer"] = Packer()
    return client


def explain(address: Address, error: Exception) -> RedisUnavailableError:
    diagnosis = next((text for kind, text in DIAGNOSES.items() if isinstance(error, kind)), "failed")
    detail = address.without_secrets(str(error)).rstrip(".")
    return RedisUnavailableError(f"Redis at {address.shown} {diagnosis} ({detail}).")

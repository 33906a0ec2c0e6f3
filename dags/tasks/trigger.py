"""What wakes the click DAG. It runs in the triggerer, so no worker is held while nobody clicks."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Self

from airflow.sdk import Connection
from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from longhist.dags.tasks.connections import redis_url
from longhist.jobs.config import Config, RedisConfig, load_config

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 10


class PendingClicks(BaseEventTrigger):
    """Fires when users are pending and no refresh holds the lease.

    An event only starts a run. The users stay in Redis until a refresh has handled them. If the run never starts,
    fails or dies, its lease expires and this fires again.
    """

    def __init__(self, name: str, connection: str | None, config_file: str | None) -> None:
        super().__init__()
        self.name, self.connection, self.config_file = name, connection, config_file

    @classmethod
    def of(cls, config: Config) -> Self:
        """Airflow stores and logs a trigger's arguments, so they say where the URL is, and never what it is."""
        in_file = "url" in config.redis.model_fields_set
        return cls(config.name, config.airflow.redis_connection, str(config.file) if in_file else None)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"name": self.name, "connection": self.connection, "config_file": self.config_file}
        return f"{__name__}.{type(self).__name__}", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Parsing a DAG need not import Redis's client or numpy.
        from longhist.featurestore import ClickWatch, StoreError

        while True:
            try:
                async with ClickWatch(await self._url(), name=self.name) as watch:
                    while True:
                        if users := await watch.take_lease():
                            yield TriggerEvent({"pending_users": users})  # type: ignore[no-untyped-call]
                        await asyncio.sleep(POLL_SECONDS)
            except StoreError as error:
                # The URL is then read again, in case its password was changed.
                self.log.warning("%s Trying again in %d s.", error, OUTAGE_SECONDS)
                await asyncio.sleep(OUTAGE_SECONDS)

    async def _url(self) -> str:
        if self.config_file:
            return (await asyncio.to_thread(load_config, self.config_file)).redis.url.get_secret_value()
        if self.connection:
            return redis_url(await Connection.async_get(self.connection))
        return RedisConfig().url.get_secret_value()

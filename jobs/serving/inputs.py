"""A user's vector and recent events, or as much of them as Redis can give. An outage must not stop the ranking."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from longhist.featurestore import AsyncVectorStore, RedisUnavailableError, StoreError, UserVector
from longhist.featurestore.events import Event
from longhist.jobs.serving.metrics import UNAVAILABLE
from longhist.jobs.serving.schema import Input

log = logging.getLogger(__name__)

LOG_EVERY_SECONDS = 10


@dataclass
class Inputs:
    found: UserVector | None = None
    recent_events: Sequence[Event] = ()
    unavailable: list[Input] = field(default_factory=list)


class InputReader:
    def __init__(self, store: AsyncVectorStore) -> None:
        self._store, self._logged_at = store, -float("inf")

    async def read(self, user: str, version: str, *, with_events: bool) -> Inputs:
        inputs = Inputs()
        if with_events:
            try:
                return Inputs(*await self._store.get_with_recent(user, version))
            except RedisUnavailableError as error:
                self._do_without(inputs, error, "vector", "recent_events")
                return inputs
            except StoreError:
                pass  # Redis answers, so one of the two may be there
        try:
            inputs.found = await self._store.get(user, version)
        except StoreError as error:
            self._do_without(inputs, error, "vector")
        try:
            inputs.recent_events = await self._store.recent(user) if with_events else []
        except StoreError as error:
            self._do_without(inputs, error, "recent_events")
        return inputs

    def _do_without(self, inputs: Inputs, error: StoreError, *missing: Input) -> None:
        inputs.unavailable += missing
        for name in missing:
            UNAVAILABLE.labels(name).inc()
        if time.monotonic() > self._logged_at + LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("Scoring without %s: %s", " and ".join(missing), error)

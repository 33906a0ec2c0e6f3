"""The jobs' way into Redis."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from longhist.featurestore import RedisUnavailableError, Served, StoreWriter
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.redis_origin import advance_origin, require_same_origin
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.rollout import Rollout


@contextlib.contextmanager
def connect(config: Config, warehouse: Warehouse, *, patient: bool = True) -> Iterator[StoreWriter]:
    """Refuses a Redis that another warehouse has filled, or a copy or a later state of this one."""
    with connect_unchecked(config, warehouse, patient=patient) as writer:
        require_same_origin(writer, warehouse)
        yield writer


def connect_unchecked(config: Config, warehouse: Warehouse, *, patient: bool = True) -> StoreWriter:
    """A `patient` writer waits out a failover or a resharding."""
    try:
        return StoreWriter(
            config.redis.url.get_secret_value(),
            warehouse=warehouse.id,
            name=config.name,
            expiry=config.redis.expiry,
            patience=timedelta(minutes=2 if patient else 0),
        )
    except ValueError as error:
        raise UsageError(f"redis.url: {error}") from None


def announce(writer: StoreWriter, warehouse: Warehouse) -> Rollout:
    """Tell Redis what the warehouse serves, whom it has forgotten, and how far its tables have come."""
    rollout = warehouse.rollout.state()
    manifests = map(warehouse.models.manifest, rollout.served)
    writer.announce(rollout.sequence, {m.model_version: Served(m.lag, m.width) for m in manifests}, rollout.live)
    advance_origin(writer, warehouse)
    return rollout


def safe_now(config: Config, warehouse: Warehouse) -> datetime:
    """The earlier of our clock and Redis's, by which the writer checks the lag. In an outage, ours.

    Every refresh starts here, so one that `publish` would refuse ends before it encodes anyone.
    """
    try:
        with connect(config, warehouse, patient=False) as writer:
            return min(writer.now(), datetime.now(UTC))
    except RedisUnavailableError:
        return datetime.now(UTC)

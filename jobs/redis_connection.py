"""The jobs' way into Redis."""

from datetime import UTC, datetime, timedelta

from longhist.featurestore import RedisUnavailableError, Served, StoreWriter
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.rollout import Rollout


def connect(config: Config, warehouse: Warehouse, *, patient: bool = True) -> StoreWriter:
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
    """Tell Redis what the warehouse serves."""
    rollout = warehouse.rollout.state()
    manifests = map(warehouse.models.manifest, rollout.served)
    writer.announce(rollout.sequence, {m.model_version: Served(m.lag, m.width) for m in manifests}, rollout.live)
    return rollout


def safe_now(config: Config, warehouse: Warehouse) -> datetime:
    """The earlier of our clock and Redis's, which has the last word on the lag. An outage does not hold up encoding."""
    try:
        with connect(config, warehouse, patient=False) as writer:
            return min(writer.now(), datetime.now(UTC))
    except RedisUnavailableError:
        return datetime.now(UTC)

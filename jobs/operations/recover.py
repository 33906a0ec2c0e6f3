"""`recover`: make Redis follow this warehouse again, after it was restored from a backup or moved."""

import logging
from dataclasses import asdict, dataclass

import pyarrow as pa

from longhist.featurestore import Origin, StoreWriter
from longhist.jobs.config import Config
from longhist.jobs.redis_connection import announce, connect_unchecked
from longhist.jobs.redis_origin import RECOVERING, location_of, tables_behind_redis
from longhist.jobs.refresh.cutoffs import start_run
from longhist.jobs.refresh.encode import Encoders, encode_listed
from longhist.jobs.refresh.publish import PublishReport, publish
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.erasures import ERASURE_SCHEMA
from longhist.model.inputs.history import micros_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecoverReport(PublishReport):
    erasures_restored: int = 0
    rebuilt: bool = False  # Redis held what the warehouse lacks, and so was emptied first
    live: str | None = None


def recover(config: Config, warehouse: Warehouse, device: str | None = None) -> RecoverReport:
    with connect_unchecked(config, warehouse) as writer:
        behind, restored = tables_behind_redis(writer, warehouse), 0
        if behind:
            log.info("Redis has seen changes to %s that the warehouse lacks", ", ".join(behind))
            writer.origin.advance(Origin(location_of(warehouse), dict.fromkeys(behind, RECOVERING)))
            restored = _restore_erasures(writer, warehouse)
            warehouse.purges.reset()  # upkeep has not seen the restored erasures, however old they are
            writer.delete_all()
            writer.origin.clear()
        rollout = announce(writer, warehouse)
    _encode_erased_users(config, warehouse, device)
    published = publish(config, warehouse) if rollout.served else PublishReport(0, 0, 0)
    return RecoverReport(**asdict(published), erasures_restored=restored, rebuilt=bool(behind), live=rollout.live)


def _restore_erasures(writer: StoreWriter, warehouse: Warehouse) -> int:
    """Erasures are the one thing that a restore loses and no log can deliver again."""
    rows = warehouse.erasures.load().rows
    known = dict(zip(rows["digest"].to_pylist(), micros_of(rows["erased_at"]).tolist(), strict=True))
    lost = [
        erasure._asdict() for erasure in writer.origin.erasures() if erasure.erased_at > known.get(erasure.digest, 0)
    ]
    if lost:
        table = warehouse.erasures.table
        restored = pa.Table.from_pylist(lost, ERASURE_SCHEMA).sort_by("slot")
        table.commit(table.folder("erasure", ERASURE_SCHEMA).write([restored]))
    return len(lost)


def _encode_erased_users(config: Config, warehouse: Warehouse, device: str | None) -> None:
    """An erasure hides only vectors from before it. A refresh that could not reach Redis may have made later ones."""
    if len(ranges := warehouse.erasures.load().ranges) and warehouse.rollout.state().served:
        run = start_run(config, warehouse, full=True)
        encode_listed(config, warehouse, run, ranges, Encoders(config, warehouse, device))

"""`promote`, `rollback` and `retire`: change which versions Redis serves, and which of them is live."""

import logging
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.redis_connection import announce, connect
from longhist.jobs.refresh.cutoffs import start_run
from longhist.jobs.refresh.encode import EncodeReport, encode
from longhist.jobs.refresh.publish import PublishReport, publish
from longhist.jobs.refresh.refresh import RefreshReport
from longhist.jobs.release.gate import GateReport, check_promotion, check_rollback
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.rollout import Action

log = logging.getLogger(__name__)

NOTHING_PUBLISHED = PublishReport(0, 0, 0)


@dataclass(frozen=True)
class RolloutReport(RefreshReport):
    model_version: str = ""
    live: str | None = None
    findings: str | None = None  # what the quality gate measured
    retired: list[str] = field(default_factory=list)


def promote(
    config: Config,
    warehouse: Warehouse,
    version: str,
    *,
    force: bool = False,
    beside: bool = False,
    retire_old: bool = False,
    no_publish: bool = False,
    cutoff: datetime | None = None,
    device: str | None = None,
) -> RolloutReport:
    """A version is served only once it is exported and everyone is encoded, and live only once it is published."""
    gate = _passed(check_promotion(config, warehouse, version, force=force, beside=beside, cutoff=cutoff))
    _export(config, warehouse, version)
    encoded = _serve(config, warehouse, version, cutoff, device)
    published = NOTHING_PUBLISHED if no_publish else publish(config, warehouse, [version])
    retired = []
    if beside:
        rollout = warehouse.rollout.state()
        # The first step of a sharded rollout must not exempt the live version from `--retire-old`.
        if version not in rollout.beside and not (no_publish and version == rollout.live):
            warehouse.rollout.record("serve", version)
    elif not published.failures:
        _make_live(config, warehouse, version, "promote")
        retired = _retire_old(config, warehouse) if retire_old else []
    return replace(_report(warehouse, version, encoded, published), findings=gate.findings, retired=retired)


def rollback(
    config: Config,
    warehouse: Warehouse,
    *,
    if_served: bool = False,
    no_publish: bool = False,
    cutoff: datetime | None = None,
    device: str | None = None,
) -> RolloutReport:
    """A version that is still served is fresh and readable, so it goes live before any other work is done."""
    version = _passed(check_rollback(config, warehouse, cutoff)).model_version
    rollout = warehouse.rollout.state()
    if version == rollout.live:
        log.info("Already rolled back to %s. To go further back, promote that version.", version)
    with connect(config, warehouse) as writer:
        is_readable = version in rollout.served and writer.is_complete(version)
    if is_readable:
        _make_live(config, warehouse, version, "rollback")
    if if_served:
        return _report(warehouse, version, EncodeReport(), NOTHING_PUBLISHED)
    _export(config, warehouse, version)
    encoded = _serve(config, warehouse, version, cutoff, device)
    published = NOTHING_PUBLISHED if no_publish else publish(config, warehouse, [version])
    if not published.failures:
        _make_live(config, warehouse, version, "rollback")
    return _report(warehouse, version, encoded, published)


def retire(config: Config, warehouse: Warehouse, version: str) -> dict[str, object]:
    warehouse.models.manifest(version)
    rollout = warehouse.rollout.state()
    if version == rollout.live:
        raise JobError(f"{version} is live. Promote another version, or roll back, before you retire it.")
    with connect(config, warehouse) as writer:
        writer.state()  # refuses another warehouse's keys
        if version in rollout.served:
            warehouse.rollout.record("retire", version)
        served = announce(writer, warehouse).served
        return {"retired": version, "keys_deleted": writer.delete(version), "served": served}


def _passed(gate: GateReport) -> GateReport:
    if gate.failures:
        raise JobError("\n".join(gate.failures))
    return gate


def _export(config: Config, warehouse: Warehouse, version: str) -> None:
    if not warehouse.exports.has(version):
        from longhist.jobs.release.export import export_to_warehouse  # torch is slow to import

        export_to_warehouse(config, warehouse, version)


def _serve(
    config: Config, warehouse: Warehouse, version: str, cutoff: datetime | None, device: str | None
) -> EncodeReport:
    """Encode everyone before the version is served: from then on, any publish may call it complete."""
    is_served = version in warehouse.rollout.state().served
    run = start_run(config, warehouse, full=not is_served, cutoff=cutoff, model=version)
    encoded = encode(config, warehouse, run, device=device)
    if not is_served:
        warehouse.rollout.record("serve", version)
    if (merged := warehouse.timelines.table.snapshot().version) != run.timelines_version:
        # A daily run merged new events meanwhile, and did not know of this version.
        more = encode(config, warehouse, replace(run, timelines_version=merged), device=device)
        encoded = replace(encoded, encoded=encoded.encoded + more.encoded, tokens=encoded.tokens + more.tokens)
    return encoded


def _make_live(config: Config, warehouse: Warehouse, version: str, step: Action) -> None:
    with connect(config, warehouse) as writer:
        if not writer.is_complete(version):
            raise JobError(
                f"Redis does not hold all of {version}, so it is not made live. "
                f"Run `longhist publish --model {version}`, and then this again."
            )
        if warehouse.rollout.state().live != version:
            warehouse.rollout.record(step, version)
            log.info("%s is live", version)
        announce(writer, warehouse)


def _retire_old(config: Config, warehouse: Warehouse) -> list[str]:
    """All but the live version, the one that a rollback goes to, and those served beside them."""
    rollout = warehouse.rollout.state()
    kept = {*rollout.lineage[-2:], *rollout.beside}
    old = [version for version in rollout.served if version not in kept]
    for version in old:
        retire(config, warehouse, version)
    return old


def _report(warehouse: Warehouse, version: str, encoded: EncodeReport, published: PublishReport) -> RolloutReport:
    counts = asdict(RefreshReport.of(encoded, published))
    return RolloutReport(**counts, model_version=version, live=warehouse.rollout.state().live)

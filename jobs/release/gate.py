"""Whether a model version may go live. All of it is checked before any encoding."""

import logging
from dataclasses import dataclass, field
from datetime import datetime

from longhist.jobs.config import Config
from longhist.jobs.evaluation.verdicts import Verdict, stored_pass
from longhist.jobs.redis_connection import connect
from longhist.jobs.refresh.cutoffs import check_cutoff
from longhist.jobs.release.room import lack_of_room
from longhist.jobs.warehouse import Warehouse

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GateReport:
    model_version: str
    failures: list[str] = field(default_factory=list)
    findings: str | None = None  # what was measured, in words


def check_promotion(
    config: Config, warehouse: Warehouse, version: str, *, force: bool, beside: bool, cutoff: datetime | None = None
) -> GateReport:
    manifest, live = warehouse.models.manifest(version), warehouse.rollout.state().live
    check_cutoff(config, warehouse, cutoff, [version])

    def refuse(reason: str) -> GateReport:
        return GateReport(version, [reason])

    if not manifest.variant.has_offline:
        return refuse(f"{version} is an ablation with no offline encoder, so it makes no vectors.")
    if not force and not manifest.trained:
        return refuse(f"{version} is untrained, so its vectors mean nothing. For a load test, promote it with --force.")
    with connect(config, warehouse) as writer:
        writer.state()  # refuses another warehouse's keys
        if not writer.is_complete(version) and (lack := lack_of_room(config, warehouse, writer, manifest, cutoff)):
            return refuse(lack)
    if force or beside or version == live:
        return GateReport(version)
    verdict = _quality(config, warehouse, version, live)
    if not verdict.passes:
        return refuse(f"{verdict.findings}\nIt is not promoted without --force.")
    return GateReport(version, findings=verdict.findings)


def check_rollback(config: Config, warehouse: Warehouse, cutoff: datetime | None = None) -> GateReport:
    """After a rollback its target is the live version, so that a rerun finishes the first and goes no further back."""
    rollout = warehouse.rollout.state()
    if not (earlier := rollout.lineage if rollout.rolled_back else rollout.lineage[:-1]):
        reason = "No version was live before this one. `longhist models` lists those that can be promoted."
        return GateReport("", [reason])
    return check_promotion(config, warehouse, earlier[-1], force=True, beside=False, cutoff=cutoff)


def _quality(config: Config, warehouse: Warehouse, version: str, live: str | None) -> Verdict:
    manifest = warehouse.models.manifest(version)
    if manifest.training.get("all_days") and (earlier := manifest.continued_from) and earlier != live:
        verdict = _quality(config, warehouse, earlier, live)
        carried = f"{version} has no held-out days, so it takes the verdict on {earlier}, which it continues."
        return Verdict(version, live, verdict.passes, f"{carried} {verdict.findings}")
    if passed := stored_pass(warehouse, version, live):
        return passed
    from longhist.jobs.evaluation.compare import judge  # CatBoost is slow to import

    return judge(config, warehouse, version, live)

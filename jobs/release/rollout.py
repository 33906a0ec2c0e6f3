"""`promote`, `rollback`, `retire` and `models`: which versions Redis serves, and which of them is live."""

import logging
from dataclasses import asdict, dataclass, replace
from datetime import datetime

from longhist.featurestore import StoreWriter, bytes_per_record
from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.redis_connection import announce, connect
from longhist.jobs.refresh.cutoffs import check_cutoff, start_run
from longhist.jobs.refresh.encode import EncodeReport, encode
from longhist.jobs.refresh.publish import publish
from longhist.jobs.refresh.refresh import RefreshReport
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.rollout import Action
from longhist.model.manifest import Manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutReport(RefreshReport):
    model_version: str = ""
    live: str | None = None


@dataclass(frozen=True)
class Verdict:
    model_version: str
    failures: list[str]


@dataclass(frozen=True)
class ModelRow:
    model_version: str
    state: str
    created_at: datetime
    trained_until: datetime | None
    target_surface: str | None
    width: int


@dataclass(frozen=True)
class ModelsReport:
    live: str | None
    served: list[str]
    models: list[ModelRow]

    def __str__(self) -> str:
        lines = [
            f"{model.model_version}  {model.state:<8}  {model.width:>5} wide  "
            + (
                f"trained on {model.target_surface} until {model.trained_until:%F %R}"
                if model.trained_until
                else "untrained"
            )
            for model in self.models
        ]
        return "\n".join(lines) or "No model versions yet. Make one with `longhist train`."


def objections(
    config: Config, warehouse: Warehouse, version: str, *, force: bool, beside: bool, cutoff: datetime | None = None
) -> list[str]:
    """Why `version` should not be promoted. All of this is known before any encoding."""
    manifest, rollout = warehouse.models.manifest(version), warehouse.rollout.state()
    check_cutoff(config, warehouse, cutoff, [version])
    if not manifest.variant.has_offline:
        return [f"{version} is an ablation with no offline encoder, so it makes no vectors."]
    if not force and not manifest.trained:
        return [f"{version} is untrained, so its vectors mean nothing. For a load test, promote it with --force."]
    with connect(config, warehouse) as writer:
        writer.state()  # refuses another warehouse's keys
        if not writer.is_complete(version) and (lack := _lack_of_room(writer, warehouse, manifest)):
            return [lack]
    if not force and not beside and rollout.live not in (None, version):
        return _worse_than_live(config, warehouse, version, str(rollout.live))
    return []


def promote(
    config: Config,
    warehouse: Warehouse,
    version: str,
    *,
    force: bool = False,
    beside: bool = False,
    cutoff: datetime | None = None,
    device: str | None = None,
) -> RolloutReport:
    if found := objections(config, warehouse, version, force=force, beside=beside, cutoff=cutoff):
        raise JobError("\n".join(found))
    return _roll_out(config, warehouse, version, None if beside else "promote", cutoff, device)


def rollback(
    config: Config, warehouse: Warehouse, *, cutoff: datetime | None = None, device: str | None = None
) -> RolloutReport:
    verdict = rollback_target(config, warehouse, cutoff)
    if verdict.failures:
        raise JobError("\n".join(verdict.failures))
    if verdict.model_version == warehouse.rollout.state().live:
        log.info("Already rolled back to %s. To go further back, promote that version.", verdict.model_version)
    return _roll_out(config, warehouse, verdict.model_version, "rollback", cutoff, device)


def rollback_target(config: Config, warehouse: Warehouse, cutoff: datetime | None = None) -> Verdict:
    """After a rollback it is the live version, so that a rerun finishes the first and does not go further back."""
    rollout = warehouse.rollout.state()
    if not (earlier := rollout.lineage if rollout.rolled_back else rollout.lineage[:-1]):
        return Verdict("", ["No version was live before this one. `longhist models` lists those that can be promoted."])
    return Verdict(earlier[-1], objections(config, warehouse, earlier[-1], force=True, beside=False, cutoff=cutoff))


def retire(config: Config, warehouse: Warehouse, version: str) -> dict[str, object]:
    warehouse.models.manifest(version)
    rollout = warehouse.rollout.state()
    if version == rollout.live:
        raise JobError(f"{version} is live. Promote another version, or roll back, before you retire it.")
    with connect(config, warehouse) as writer:
        writer.state()
        if version in rollout.served:
            warehouse.rollout.record("retire", version)
        served = announce(writer, warehouse).served
        return {"retired": version, "keys_deleted": writer.delete(version), "served": served}


def models(warehouse: Warehouse) -> ModelsReport:
    rollout = warehouse.rollout.state()
    states = dict.fromkeys(rollout.retired_at, "retired") | dict.fromkeys(rollout.served, "served")
    rows = [
        ModelRow(
            m.model_version,
            "live" if m.model_version == rollout.live else states.get(m.model_version, "new"),
            m.created_at,
            m.trained_until,
            m.target_surface,
            m.width,
        )
        for m in warehouse.models.all()
    ]
    return ModelsReport(rollout.live, rollout.served, rows)


def _roll_out(
    config: Config, warehouse: Warehouse, version: str, step: Action | None, cutoff: datetime | None, device: str | None
) -> RolloutReport:
    """Served only once everyone is encoded, since any publish may then call it complete; live only once published."""
    run = start_run(config, warehouse, full=True, cutoff=cutoff, model=version)
    encoded = encode(config, warehouse, run, device=device)
    if version not in warehouse.rollout.state().served:
        warehouse.rollout.record("serve", version)
    if (merged := warehouse.timelines.table.snapshot().version) != run.timelines_version:
        # A daily run went by, and did not know of this version.
        more = encode(config, warehouse, replace(run, timelines_version=merged), device=device)
        encoded = EncodeReport(encoded.encoded + more.encoded, encoded.unchanged, 0, encoded.tokens + more.tokens)
    published = publish(config, warehouse, [version])
    if step and not published.failures and warehouse.rollout.state().live != version:
        warehouse.rollout.record(step, version)
    with connect(config, warehouse) as writer:
        live = announce(writer, warehouse).live
    return RolloutReport(**asdict(RefreshReport.of(encoded, published)), model_version=version, live=live)


def _lack_of_room(writer: StoreWriter, warehouse: Warehouse, manifest: Manifest) -> str | None:
    free, users = writer.memory().free, warehouse.timelines.pin().count_users()
    needed = users * bytes_per_record(manifest.width)
    if free is None or needed <= free:
        return None
    return (
        f"Redis has {free / 1e6:,.1f} MB free, and {users:,} vectors of {manifest.model_version} need "
        f"{needed / 1e6:,.1f} MB. Retire a version that is no longer read, or give Redis more memory."
    )


def _worse_than_live(config: Config, warehouse: Warehouse, version: str, live: str) -> list[str]:
    if not warehouse.models.manifest(live).trained:
        return []
    from longhist.jobs.evaluation.compare import TooFewImpressionsError, compare  # CatBoost is slow to import

    try:
        comparison = compare(config, warehouse, version, live)
    except TooFewImpressionsError as error:
        return [f"{error}\nTo promote it unmeasured, add --force."]
    log.info("%s", comparison)
    return [f"{comparison}\nIt evaluates worse, and is not promoted without --force."] if comparison.worse else []

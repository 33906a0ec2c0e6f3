"""`backfill`: read some days' files again, let each replace what it delivered before, and refresh whom that changes."""

from dataclasses import asdict, dataclass, field, replace
from datetime import datetime

import numpy as np
import pyarrow as pa

from longhist.jobs.config import Config
from longhist.jobs.drift.mappings import mapping_warnings
from longhist.jobs.ingest.corrections import Correction, Scope, correct
from longhist.jobs.ingest.merge import merge, unmerged
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.refresh.cutoffs import check_cutoff
from longhist.jobs.refresh.refresh import refresh_vectors
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.events import COPY_SCHEMA, ledger_of
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.timelines import standing
from longhist.model.inputs.resolution import resolve


@dataclass(frozen=True, kw_only=True)
class BackfillReport:
    files: int
    rows: int
    accepted: int
    duplicates: int
    filtered: int
    rejected: int
    replaced: list[str]
    retracted: list[str]
    restored: list[str]
    reused_paths: list[str]
    missing_files: list[str]
    events_added: int | None = None  # these three in a dry run
    events_dropped: int | None = None
    users_affected: int | None = None
    encoded: int = 0
    unchanged: int = 0
    tokens: int = 0
    written: int = 0
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def backfill(
    config: Config,
    warehouse: Warehouse,
    scope: Scope,
    *,
    refresh: bool = True,
    cutoff: datetime | None = None,
    device: str | None = None,
) -> BackfillReport:
    served = warehouse.rollout.state().served
    check_cutoff(config, warehouse, cutoff, served)
    with Spark(config) as spark:
        ledger = warehouse.events.ledger()
        correction = correct(spark, config, warehouse, ledger, scope)
        correction.staged.commit(warehouse, ledger, [*correction.other_entries, *correction.withdrawn])
        merge(spark, config, warehouse)
    report = replace(_report(correction), warnings=mapping_warnings(config, warehouse))
    if not refresh or not served:
        return report
    done = refresh_vectors(config, warehouse, full=False, cutoff=cutoff, device=device)
    counts = {name: getattr(done, name) for name in ("encoded", "unchanged", "tokens", "written")}
    return replace(report, **counts, failures=report.failures + done.failures)


def rehearse(config: Config, warehouse: Warehouse, scope: Scope) -> BackfillReport:
    """Compare every timeline with what it would become. An event that changes counts as dropped and added."""
    events, pinned = warehouse.events.table.snapshot(), warehouse.timelines.pin()
    ledger = ledger_of(events)
    with Spark(config) as spark:
        correction = correct(spark, config, warehouse, ledger.read(), scope)
    withdrawn = pa.concat_arrays([ledger.withdrawn, pa.array([old.id for old in correction.withdrawn], pa.int64())])
    old_files = pinned.files + unmerged(events, pinned.ledger)[1]
    new_files = [file for file in correction.staged.written if file.partition == "event"]
    added = dropped = users = 0
    for old, new in (
        scan((old_files, COPY_SCHEMA), (new_files, COPY_SCHEMA)) if new_files or correction.withdrawn else ()
    ):
        sides = []
        for sign, copies, without in ((-1, old, ledger.withdrawn), (1, pa.concat_tables([old, new]), withdrawn)):
            found = resolve(standing(copies, without, pinned.erasures), config.ads_surfaces).events
            sides.append(
                found.select(["user", "content", "clicked_at"]).append_column("sign", [np.full(len(found), sign)])
            )
        net = pa.concat_tables(sides).group_by(["user", "content", "clicked_at"]).aggregate([("sign", "sum")])
        signs = np.asarray(net["sign_sum"])
        added, dropped = added + int((signs > 0).sum()), dropped + int((signs < 0).sum())
        users += len(net["user"].filter(signs != 0).unique())
    correction.discard()
    report = replace(_report(correction), warnings=mapping_warnings(config, warehouse))
    return replace(report, events_added=added, events_dropped=dropped, users_affected=users)


def _report(correction: Correction) -> BackfillReport:
    return BackfillReport(
        **asdict(correction.staged.report()),
        replaced=sorted({old.file for old in correction.withdrawn if old.state == "replaced"}),
        retracted=sorted({old.file for old in correction.withdrawn if old.state == "retracted"}),
        restored=correction.restored,
        reused_paths=correction.reused_paths,
        missing_files=correction.missing_files,
    )

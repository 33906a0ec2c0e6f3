"""`status`: is every source arriving, and is every user's vector in Redis and fresh?"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.featurestore import StoreError, StoreWriter
from longhist.jobs.config import Config
from longhist.jobs.drift.jumps import drift_failures
from longhist.jobs.ingest.status import SourceStatus, source_status
from longhist.jobs.operations.forget import purge_time
from longhist.jobs.operations.overdue_erasures import count_overdue_erasures
from longhist.jobs.operations.redis_status import compare_version, disagreements
from longhist.jobs.redis_connection import connect
from longhist.jobs.redis_origin import DivergedError
from longhist.jobs.refresh.triage import histories_at
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.jobs.warehouse.vectors import HEADER_SCHEMA, current
from longhist.model.inputs.history import micros_of, to_micros
from longhist.model.inputs.resolution import count_unlinked_clicks

SAMPLED_ROWS = 1_000_000
REDIS_SAMPLE = 2_000
DAY = timedelta(days=1)


@dataclass
class ModelStatus:
    live: bool
    age_days: float  # since the end of its training data
    unknown_surfaces: list[str]
    users: int = 0  # who have a history at the cutoff
    coverage: float | None = None  # the share of them with a vector
    in_redis: float | None = None  # the share of those vectors that Redis holds
    outdated_in_redis: float | None = None  # the share for which it holds an older record
    readable: bool | None = None
    median_vector_age_days: float | None = None
    oldest_vector_age_days: float | None = None
    days_since_full_refresh: float | None = None


@dataclass
class StatusReport:
    sources: dict[str, SourceStatus]
    models: dict[str, ModelStatus]
    sampled_share: float  # counts of users and clicks are scaled up from this share of users
    clicks_without_impression: int
    live: str | None = None
    overdue_erasures: int = 0  # forgotten users whose rows are on disk past the promised day
    pending_clicks: int | None = None
    oldest_pending_click_seconds: float | None = None
    redis_used_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def status(config: Config, warehouse: Warehouse) -> StatusReport:
    now, ledger, pinned = datetime.now(UTC), warehouse.events.ledger(), warehouse.timelines.pin()
    share = min(1.0, SAMPLED_ROWS / max(pinned.rows, 1))
    sample = pinned.within([(0, round(slots.SLOTS * share))])
    rollout = warehouse.rollout.state()
    models = {version: _model(config, warehouse, sample, share, version, now) for version in rollout.served}
    report = StatusReport(
        sources={name: source_status(config, ledger, name) for name in config.sources},
        models={version: model for version, (model, _) in models.items()},
        sampled_share=share,
        clicks_without_impression=round(_stray_clicks(sample) / share),
        live=rollout.live,
        overdue_erasures=count_overdue_erasures(config, warehouse, now),
    )
    _find_overdue(config, report, now)
    report.failures += drift_failures(config, warehouse)
    if warehouse.rollout.table.snapshot().version >= 0:  # else no job has ever reached Redis
        try:
            with connect(config, warehouse, patient=False) as writer:
                report.failures += disagreements(writer, rollout, pinned.stored_erasures)
                _ask_redis(config, writer, report, {version: rows for version, (_, rows) in models.items()}, now)
        except (DivergedError, StoreError) as error:
            report.failures.append(str(error))
    return report


def _model(
    config: Config, warehouse: Warehouse, sample: PinnedTimelines, share: float, version: str, now: datetime
) -> tuple[ModelStatus, pa.Table]:
    """Its state in the warehouse, and some of the rows that Redis should hold."""
    manifest = warehouse.models.manifest(version)
    model = ModelStatus(
        live=version == warehouse.rollout.state().live,
        age_days=round((now - (manifest.trained_until or manifest.created_at)) / DAY, 1),
        unknown_surfaces=sorted(config.surfaces.keys() - manifest.surfaces.keys()),
    )
    files, users, held = warehouse.vectors.table.snapshot().of(version), 0, [HEADER_SCHEMA.empty_table()]
    cutoff = to_micros(now - manifest.lag)
    for copies, rows in sample.copies((files, HEADER_SCHEMA), before=cutoff):
        histories = histories_at(sample.resolve(copies), cutoff, manifest)
        expected = histories.users.filter(histories.lengths > 0)
        users += len(expected)
        held.append(current(rows, sample.erasures).filter(pc.field("user").isin(expected)))
    vectors = pa.concat_tables(held).filter(pc.field("state") != "empty")
    model.users = round(users / share)
    model.coverage = round(len(vectors) / users, 4) if users else None
    if len(vectors):
        ages, since = ((to_micros(now) - micros_of(vectors[name])) / 86_400e6 for name in ("cutoff", "written_at"))
        model.median_vector_age_days = round(float(np.median(ages)), 2)
        model.oldest_vector_age_days = round(float(ages.max()), 2)
        model.days_since_full_refresh = round(float(since.max()), 2)
    return model, vectors[:REDIS_SAMPLE]


def _stray_clicks(sample: PinnedTimelines) -> int:
    return sum(
        count_unlinked_clicks(sample.standing(copies), sample.ads_surfaces)
        for (copies,) in sample.copies(large="skip")
        if copies["impression_id"].null_count < len(copies)
    )


def _ask_redis(
    config: Config, writer: StoreWriter, report: StatusReport, samples: dict[str, pa.Table], now: datetime
) -> None:
    for version, model in report.models.items():
        found = compare_version(config, writer, version, samples[version], now)
        model.readable, model.in_redis = found.readable, found.in_redis
        model.outdated_in_redis = found.outdated_in_redis
        report.failures += found.failures
    if config.redis.recent_events and report.models and not writer.recent.is_complete():
        report.failures.append("Redis lacks recent events, so reads of them fail. Run `longhist publish`.")
    backlog, memory = writer.clicks.backlog(), writer.memory()
    report.pending_clicks, report.redis_used_bytes = backlog.users, memory.used
    report.oldest_pending_click_seconds = round(backlog.oldest.total_seconds(), 1) if backlog.oldest else None
    if backlog.oldest and backlog.oldest > config.status.clicks_overdue_after:
        report.failures.append(f"Click refreshes are overdue: {backlog.users:,} users wait. Is the click DAG running?")
    if memory.evicting_policy:
        report.failures.append(
            f"Redis's maxmemory-policy is {memory.evicting_policy}, so when it is full it evicts vectors, and reads "
            "of users with no vector then fail. Set it to noeviction."
        )


def _find_overdue(config: Config, report: StatusReport, now: datetime) -> None:
    fail, warn, limits = report.failures.append, report.warnings.append, config.status
    for name, source in report.sources.items():
        allowed = config.sources[name].overdue_after or config.model.lag
        if source.newest_file_read_at is None:
            warn(f"Source {name} has delivered nothing yet.")
        elif now - source.newest_file_read_at > allowed:
            cause = "Run `longhist ingest`" if source.unread_files else "See why its logs have stopped"
            fail(f"Source {name} is overdue: no new file since {source.newest_file_read_at:%F %R} UTC. {cause}.")
        if source.refused_files:
            warn(f"Source {name} has refused files. `longhist ingest` says why.")
        if source.changed_files or source.files_under_another_mapping:
            days = " --from {} --to {}".format(*source.changed_days) if source.changed_days else ""
            warn(f"Source {name} has rows or a mapping that changed. `longhist backfill{days}` reads them again.")
    if not report.models:
        warn("No model version is served. Run `longhist train`, then `longhist promote VERSION`.")
    for version, model in report.models.items():
        if (model.days_since_full_refresh or 0) * DAY > limits.full_refresh_overdue_after:
            fail(f"Model {version} is overdue: no full refresh for {model.days_since_full_refresh} days.")
        if model.unknown_surfaces:
            warn(f"Model {version} was not trained with {', '.join(model.unknown_surfaces)}: it leaves those out.")
    if report.overdue_erasures:
        fail(
            f"Erasures are overdue: rows of {report.overdue_erasures:,} users are on disk over "
            f"{purge_time(config).days} days after they were forgotten. Run `longhist upkeep`, and again once "
            "storage.vacuum_after has passed. Is the weekly DAG running?"
        )

"""`plan`: pin a run for its shards, find who is due, and deal them out in equal numbers of tokens."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np

from longhist.jobs.config import Config
from longhist.jobs.ingest.spark import TASK_BYTES, Spark
from longhist.jobs.refresh.cutoffs import Run
from longhist.jobs.refresh.encode import EncodeReport, Parts
from longhist.jobs.refresh.screening import Screen, screen_for
from longhist.jobs.refresh.shards import COUNTED_ROWS, ShardPlan, deal
from longhist.jobs.refresh.triage import triage
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import ROW_GROUP_ROWS
from longhist.model.inputs.history import Ints, from_micros


@dataclass(frozen=True)
class PlanReport:
    plan: str
    cutoff: datetime
    shards: list[str]  # those with work
    due: int | None  # users to encode; None where they were not counted
    unchanged: int | None
    tokens: int | None


def plan(spark: Spark, config: Config, warehouse: Warehouse, run: Run, users: list[str] | None = None) -> PlanReport:
    """For everyone, or only for `users`. It settles those who need no encoding, so an idle shard never starts."""
    counts, count = EncodeReport(), config.encode.shards
    rows = warehouse.timelines.pin(run.timelines_version).rows
    if users is None:
        to_read = {
            version: _screen(spark, screen_for(config, warehouse, run, version), counts) for version in run.cutoffs
        }
    else:
        to_read = dict.fromkeys(run.cutoffs, slots.of(users))
    listed = [found for found in to_read.values() if found is not None]
    candidates = np.concatenate(listed) if len(listed) == len(to_read) else None

    is_counted = rows <= COUNTED_ROWS or (candidates is not None and len(candidates) * ROW_GROUP_ROWS <= COUNTED_ROWS)
    if is_counted:
        candidates, tokens = _due(config, warehouse, run, to_read, counts)
        shards = deal([(candidates, tokens)], count)
    else:
        shards = slots.split(count) if candidates is None else deal([(candidates, np.ones_like(candidates))], count)
    made = ShardPlan(run, shards, covers_everyone=users is None)
    made.save(warehouse, candidates)
    made.record_if_finished(config, warehouse)
    return PlanReport(
        made.name,
        from_micros(min(run.cutoffs.values())),
        [f"{index}/{count}" for index in made.with_work],
        *((counts.encoded, counts.unchanged, counts.tokens) if is_counted else (None, None, None)),
    )


def _screen(spark: Spark, screen: Screen | None, counts: EncodeReport) -> Ints | None:
    """The slots that have to be read, or None for all."""
    if screen is None:
        return None
    parts = spark.map(screen, slots.split(1 + screen.size // TASK_BYTES), screen.size)
    counts.unchanged += sum(part.unchanged for part in parts)
    return np.concatenate([part.to_read for part in parts])


def _due(
    config: Config, warehouse: Warehouse, run: Run, to_read: dict[str, Ints | None], counts: EncodeReport
) -> tuple[Ints, Ints]:
    """The slot and the tokens of each user who is due."""
    due = [np.zeros((2, 0), np.int64)]
    for version, listed in to_read.items():
        settled, ranges = Parts(warehouse, run, version), slots.ALL if listed is None else slots.only(listed)
        for chunk in triage(config, warehouse, run, version, ranges):
            settled.add(chunk.settled)
            counts.count(chunk)
            due.append(np.stack([np.asarray(chunk.due_rows["slot"], np.int64), chunk.tokens]))
        settled.finish()
    slot, tokens = np.concatenate(due, axis=1)
    return slot, tokens

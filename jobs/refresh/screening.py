"""Whose timelines a refresh has to read, given the last one that reached everyone.

That refresh left each user either up to date at its cutoff, or waiting for a full one. Since then, a history can have
changed in only two ways: rows were merged or withdrawn, or rows have aged past the new cutoff. A few narrow columns of
the newest files tell both. Users whom neither touches are renewed here, and `triage` reads those who may be due.
"""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.jobs.config import Config
from longhist.jobs.refresh.cutoffs import Run, stored_vectors
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.erasures import Erasures, StoredErasures
from longhist.jobs.warehouse.events import copy_columns
from longhist.jobs.warehouse.ledger import Ledger
from longhist.jobs.warehouse.parquet import ROW_GROUP_ROWS, Chunk, DataFile, FileWriter, scan
from longhist.jobs.warehouse.refreshes import FinishedRefresh
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.jobs.warehouse.vectors import HEADER_SCHEMA, VectorsTable, current
from longhist.model.inputs.history import HOUR, TIME, Ints, micros_of

RECENT_COLUMNS = copy_columns("user", "timestamp", "clicked_at", "event_id", "impression_id")
DELIVERED_COLUMNS = copy_columns("user", "timestamp", "delivery")
NARROW_ROW_BYTES = 16
# A click that is stamped before its impression counts from the impression. Beyond this, it waits for a full refresh.
CLICK_SKEW = 24 * HOUR


@dataclass
class Screened:
    to_read: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # slots
    unchanged: int = 0
    waiting: int = 0


@dataclass(frozen=True)
class Screen:
    """One model version's screening. It is sent to Spark's executors, so it holds file names and no rows."""

    run: Run
    model_version: str
    last: FinishedRefresh
    vectors: VectorsTable
    erasures: StoredErasures
    idle_before: int | None
    stored: list[DataFile]  # of `vectors`
    recent: list[DataFile]  # of `timelines`, with an event or a click since the last cutoff
    delivered: list[DataFile]  # with the rows of the `changed` deliveries
    changed: pa.Array  # the deliveries that were merged or withdrawn since
    backfilled: pa.Array

    @property
    def cutoff(self) -> int:
        return self.run.cutoffs[self.model_version]

    @property
    def size(self) -> int:
        """About how many bytes it reads."""
        return NARROW_ROW_BYTES * sum(file.rows for file in [*self.stored, *self.recent, *self.delivered])

    def __call__(self, ranges: slots.Ranges) -> Screened:
        """It stages the renewals."""
        found, renewals = Screened(), FileWriter(self.vectors.folder(self.model_version, self.cutoff))
        sides = (self.stored, HEADER_SCHEMA), (self.recent, RECENT_COLUMNS), (self.delivered, DELIVERED_COLUMNS)
        to_read, erasures = [found.to_read], self.erasures.load(ranges)

        def leave_to_triage(slot: slots.Ranges) -> list[Chunk]:
            to_read.append(slots.as_array(slot)[:, 0])
            return []

        for stored, recent, delivered in scan(*sides, ranges=ranges, read_large=leave_to_triage):
            stored = current(stored, erasures)
            slots_to_read, is_waiting = self._sort_out(stored, recent, delivered, erasures)
            # Users who share a slot are read together.
            is_settled = ~np.isin(stored["slot"], slots_to_read) & _has_vector(stored)
            renewals.add(self._renewals(stored.filter(is_settled & ~is_waiting)))
            to_read.append(slots_to_read)
            found.unchanged += int((is_settled & ~is_waiting).sum())
            found.waiting += int((is_settled & is_waiting).sum())
        self.vectors.stage(renewals.close())
        found.to_read = np.concatenate(to_read)
        return found

    def _sort_out(
        self, stored: pa.Table, recent: pa.Table, delivered: pa.Table, erasures: Erasures
    ) -> tuple[Ints, NDArray[np.bool_]]:
        """The slots of the users who may be due, and for each `stored` user whether they have browsed since."""
        last, version = self.last, self.run.timelines_version
        aged, clicks = self._aged(recent)
        delivered = delivered.filter(pc.is_in(delivered["delivery"], self.changed))
        is_backfilled = np.asarray(pc.is_in(delivered["delivery"], self.backfilled))
        late = delivered.filter(is_backfilled | (micros_of(delivered["timestamp"]) < last.cutoff))
        new_users = aged.filter(~_among(aged, stored.filter(_has_vector(stored))))

        cutoffs, versions = micros_of(stored["cutoff"]), np.asarray(stored["timelines_version"])
        has_aged_rows = _among(stored, aged)
        is_waiting = has_aged_rows | (cutoffs < last.cutoff)
        # Rows of other runs, such as click refreshes, of which the last refresh's record says nothing.
        is_unaccounted = (versions > version) | ((cutoffs >= last.cutoff) & (versions < last.timelines_version))
        is_unaccounted |= (cutoffs > last.cutoff) & (has_aged_rows | _among(stored, delivered))
        # A forgotten user has a vector if they came back, or if it was written before the erasure could be read.
        may_be_due = (is_waiting & self.run.full) | erasures.cover(stored, time=None)
        if self.idle_before is not None:
            may_be_due |= micros_of(stored["last_event_at"]) < self.idle_before

        to_read = [clicks, late, new_users, stored.filter(is_unaccounted | (may_be_due & _has_vector(stored)))]
        return np.unique(np.concatenate([np.asarray(rows["slot"], np.int64) for rows in to_read])), is_waiting

    def _aged(self, recent: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The rows whose time lies between the two cutoffs, and those whose click does."""

        def between(times: Ints, start: int = self.last.cutoff) -> NDArray[np.bool_]:
            return (start <= times) & (times < self.cutoff)

        times = micros_of(recent["timestamp"])
        aged, is_logged_apart = recent.filter(between(times)), np.asarray(pc.is_valid(recent["impression_id"]))
        clicks = recent.filter(between(micros_of(recent["clicked_at"])) | (is_logged_apart & between(times)))
        early_clicks = recent.filter(is_logged_apart & between(times, self.last.cutoff - CLICK_SKEW))
        on_aged = aged.join(early_clicks, ["user", "event_id"], ["user", "impression_id"], "left semi")
        return aged, pa.concat_tables([clicks, on_aged])

    def _renewals(self, stored: pa.Table) -> pa.Table:
        cutoffs, versions = micros_of(stored["cutoff"]), np.asarray(stored["timelines_version"])
        stored = stored.filter(
            (cutoffs < self.cutoff) | ((cutoffs == self.cutoff) & (versions < self.run.timelines_version))
        )
        renewed = {
            "state": pa.scalar("renewed"),
            "cutoff": pa.scalar(self.cutoff, TIME),
            "timelines_version": pa.scalar(self.run.timelines_version),
            "written_at": pa.scalar(datetime.now(UTC), TIME),
            "vector": pa.scalar(None, pa.binary()),
        }
        columns = {name: pa.repeat(value, len(stored)) for name, value in renewed.items()}
        return pa.table({name: stored[name] for name in stored.column_names} | columns)


def screen_for(config: Config, warehouse: Warehouse, run: Run, version: str) -> Screen | None:
    """None if every timeline has to be read. So it is in the weekly run, where most users are due."""
    last, cutoff = warehouse.refreshes.last(version), run.cutoffs[version]
    if last is None or last.settings != _settings(config) or (run.full and not last.full):
        return None
    pinned = warehouse.timelines.pin(run.timelines_version)
    follows_last = cutoff >= last.cutoff and pinned.version >= last.timelines_version
    if not follows_last or not pinned.ledger.batches.issuperset(last.batches):
        return None

    entries, active_within = pinned.ledger.index, config.redis.active_within
    is_new = pc.invert(pc.is_in(entries["batch"], pa.array(last.batches, pa.string())))
    changed = pc.unique(entries["delivery"].filter(is_new))
    their_entries = pinned.ledger.where("delivery", changed)
    return Screen(
        run,
        version,
        last,
        warehouse.vectors,
        pinned.stored_erasures,
        idle_before=None if active_within is None else cutoff - active_within // timedelta(microseconds=1),
        stored=stored_vectors(warehouse, run, version),
        recent=[
            file
            for file in pinned.files
            if cutoff > last.cutoff and (file.last_at is None or file.last_at > last.cutoff - CLICK_SKEW)
        ],
        delivered=_files_with(warehouse, pinned, their_entries),
        changed=changed,
        backfilled=pa.array([each.id for each in their_entries if each.backfilled_at], pa.int64()),
    )


def record_finished(config: Config, warehouse: Warehouse, run: Run) -> None:
    """To be called once every user's row for `run` is staged."""
    batches = sorted(warehouse.timelines.pin(run.timelines_version).ledger.batches)
    for version, cutoff in run.cutoffs.items():
        refresh = FinishedRefresh(cutoff, run.timelines_version, run.full, run.started_at, batches, _settings(config))
        warehouse.refreshes.record(version, refresh)


def _files_with(warehouse: Warehouse, pinned: PinnedTimelines, deliveries: Ledger) -> list[DataFile]:
    """Those of `events`; or after many small merges, the compacted `timelines`, which may lack withdrawn rows."""
    events = warehouse.events.table.snapshot().of("event")

    def as_delivered(entries: pa.Table) -> list[DataFile]:
        batches = set(entries["batch"].to_pylist())
        return [file for file in events if file.label in batches]

    withdrawn = deliveries.rows.filter(pc.field("delivery").isin(pinned.ledger.withdrawn))
    choices = as_delivered(deliveries.rows), [*pinned.files, *as_delivered(withdrawn)]
    return min(choices, key=lambda files: sum(max(file.rows, ROW_GROUP_ROWS) for file in files))


def _settings(config: Config) -> str:
    return json.dumps([sorted(config.ads_surfaces), config.redis.active_within], default=str)


def _has_vector(stored: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(pc.not_equal(stored["state"], "empty"), bool)


def _among(rows: pa.Table, others: pa.Table) -> NDArray[np.bool_]:
    """Which of `rows` belong to a user who has a row in `others`."""
    return np.asarray(pc.is_in(rows["user"], others["user"].combine_chunks()), bool)

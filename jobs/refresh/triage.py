"""Who needs encoding. This is the refresh policy, and it needs no model weights."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.jobs.config import Config
from longhist.jobs.refresh.cutoffs import Run, stored_vectors
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import Chunk
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.jobs.warehouse.vectors import HEADER_SCHEMA, current
from longhist.model.inputs import tokenizer
from longhist.model.inputs.history import TIME, Ints, Timelines
from longhist.model.manifest import Manifest
from longhist.model.workers import in_parallel

TRIAGE_COLUMNS = ("timestamp", "surface", "clicked_at", "content", "row")


@dataclass(frozen=True)
class Triage:
    """What is to be done about one chunk of users. Rows are for `vectors`, and in order of slot."""

    due: Timelines  # histories to encode
    due_rows: pa.Table
    tokens: Ints  # in each of them
    settled: pa.Table  # renewals, and histories that have become empty
    unchanged: int
    waiting: int  # have new events, but none that makes them due before the next full refresh


def triage(
    config: Config,
    warehouse: Warehouse,
    run: Run,
    version: str,
    ranges: slots.Ranges = slots.ALL,
    users: Collection[str] | None = None,
    workers: int = 0,
) -> Iterator[Triage]:
    """The caller's thread reads, and `workers` others resolve what it has read."""
    pinned = warehouse.timelines.pin(run.timelines_version).within(ranges)
    stored, manifest = stored_vectors(warehouse, run, version), warehouse.models.manifest(version)
    policy = _Policy(pinned, manifest, run.cutoffs[version], run.full, config.redis.active_within)

    def apply(chunk: Chunk) -> Triage:
        if users is not None:
            chunk = [rows.filter(pc.is_in(rows["user"], pa.array(users, pa.string()))) for rows in chunk]
        return policy.apply(chunk[0], current(chunk[1], pinned.erasures))

    yield from in_parallel(apply, pinned.copies((stored, HEADER_SCHEMA), before=policy.cutoff), workers)


def histories_at(timelines: Timelines, cutoff: int | Ints, manifest: Manifest) -> Timelines:
    return timelines.before(cutoff).newest(manifest.surfaces, manifest.max_tokens)


def fingerprints(histories: Timelines) -> Ints:
    """Content decides the order of events, so a sum of their hashes will do. An empty history has 0."""
    content = np.asarray(histories.events["content"]).view(np.uint64)
    clicked = np.asarray(pc.is_valid(histories.events["clicked_at"]))
    mixed = (content ^ (content >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    return histories.total(np.where(clicked, mixed ^ (mixed >> np.uint64(32)), content).view(np.int64))


def _with_coded_surfaces(events: pa.Table) -> pa.Table:
    """Each count of tokens would otherwise hash every row's surface."""
    coded = events["surface"].combine_chunks().dictionary_encode()
    return events.set_column(events.column_names.index("surface"), "surface", coded)


def _for_encoding(histories: Timelines, copies: pa.Table) -> Timelines:
    narrow = histories.events
    wide = copies.select([name for name in tokenizer.COLUMNS if name not in TRIAGE_COLUMNS]).take(narrow["row"])
    events = pa.table([*narrow.columns, *wide.columns], [*narrow.column_names, *wide.column_names])
    return Timelines(histories.users, events, histories.offsets)


@dataclass(frozen=True)
class _Policy:
    pinned: PinnedTimelines
    manifest: Manifest
    cutoff: int
    full: bool
    active_within: timedelta | None

    def apply(self, copies: pa.Table, stored: pa.Table) -> Triage:
        # The wide columns are copied only once, and only for the users who are due.
        numbered = copies.append_column("row", pa.array(np.arange(len(copies))))
        timelines = self.pinned.resolve(numbered, TRIAGE_COLUMNS).including(stored["user"])
        timelines = replace(timelines, events=_with_coded_surfaces(timelines.events))
        stored = stored.take(pc.index_in(timelines.users, stored["user"]))  # nulls for new users
        histories = self._without_idle(histories_at(timelines, self.cutoff, self.manifest))
        fingerprint = fingerprints(histories)

        old_cutoff, old_version, old_fingerprint = (
            np.asarray(pc.fill_null(stored[name].cast(pa.int64()), 0))
            for name in ("cutoff", "timelines_version", "fingerprint")
        )
        # How far this run is ahead of the stored row. If it is behind, its row would never be the highest.
        lead = np.where(old_cutoff == self.cutoff, self.pinned.version - old_version, self.cutoff - old_cutoff)
        is_empty, is_same = histories.lengths == 0, fingerprint == old_fingerprint
        changed = ~is_empty & ~is_same
        due = changed & (lead >= 0)
        if not self.full and due.any():
            is_new = old_fingerprint == 0
            past_changed = fingerprints(histories_at(timelines, old_cutoff, self.manifest)) != old_fingerprint
            clicks = histories.click_times
            clicked = histories.total((old_cutoff[histories.owner] <= clicks) & (clicks < self.cutoff)) > 0
            due &= is_new | past_changed | clicked | self._backfilled(copies, stored)
        settled = np.where(is_empty, ~is_same & (lead >= 0), is_same & (lead > 0))

        rows = self._rows(histories, fingerprint, np.select([is_empty, is_same], ["empty", "renewed"], "encoded"))
        by_slot = np.argsort(np.asarray(rows["slot"]), kind="stable")
        due_users = by_slot[due[by_slot]]
        return Triage(
            due=_for_encoding(histories.take(due_users), copies),
            due_rows=rows.take(due_users),
            tokens=histories.total(histories.tokens(self.manifest.surfaces))[due_users],
            settled=rows.take(by_slot[settled[by_slot]]),
            unchanged=int((is_same & ~is_empty).sum()),
            waiting=int((changed & ~due).sum()),
        )

    def _without_idle(self, histories: Timelines) -> Timelines:
        if self.active_within is None:
            return histories
        since = self.cutoff - self.active_within // timedelta(microseconds=1)
        return histories.keep((histories.total(histories.times >= since) > 0)[histories.owner])

    def _backfilled(self, copies: pa.Table, stored: pa.Table) -> NDArray[np.bool_]:
        """Whose rows a backfill has touched since their vector was written."""
        times = self.pinned.ledger.backfilled_at
        touched = np.zeros(len(stored), bool)
        if times:
            at = pa.array(times.values(), TIME).take(pc.index_in(copies["delivery"], pa.array(times, pa.int64())))
            user = pc.index_in(copies["user"], stored["user"])
            is_later = pc.greater(at, stored["written_at"].take(user))
            touched[np.asarray(user.filter(is_later))] = True
        return touched

    def _rows(self, histories: Timelines, fingerprint: Ints, states: NDArray[np.str_]) -> pa.Table:
        count = len(histories)
        last_rows = pa.array(histories.offsets[1:] - 1, mask=histories.lengths == 0)
        columns = {
            "slot": slots.of(histories.users.to_pylist()),
            "user": histories.users,
            "state": pa.array(states.tolist(), pa.string()),
            "cutoff": pa.repeat(pa.scalar(self.cutoff, TIME), count),
            "timelines_version": np.full(count, self.pinned.version),
            "fingerprint": fingerprint,
            "last_event_at": histories.events["timestamp"].take(last_rows),
            "written_at": pa.repeat(pa.scalar(datetime.now(UTC), TIME), count),
        }
        return pa.table(columns, schema=HEADER_SCHEMA)

"""`refresh --clicks`: the users who have waited longest, a batch at a time, for about a minute."""

import logging
import time
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

from longhist.jobs.config import Config
from longhist.jobs.redis_connection import connect
from longhist.jobs.refresh.cutoffs import Run, check_cutoff, start_run
from longhist.jobs.refresh.encode import Encoders, encode_listed
from longhist.jobs.refresh.publish import publish
from longhist.jobs.refresh.refresh import RefreshReport
from longhist.jobs.refresh.triage import triage
from longhist.jobs.warehouse import Warehouse, slots

log = logging.getLogger(__name__)

RUN_SECONDS = 60
BATCH_SECONDS = 15
FIRST_BATCH_USERS = 32
MAX_BATCH_USERS = 100_000
GROWTH = 8
MAX_PLANNED_USERS = 1_000_000
SUMMED = ("encoded", "unchanged", "waiting", "tokens", "written", "stale", "refused", "failures")


@dataclass(frozen=True)
class ClickReport(RefreshReport):
    backlog: int = field(default=0, kw_only=True)  # the users still queued, if a second run would not be enough

    def plus(self, batch: RefreshReport) -> Self:
        return replace(self, **{name: getattr(self, name) + getattr(batch, name) for name in SUMMED})


def refresh_clicks(
    config: Config, warehouse: Warehouse, *, cutoff: datetime | None = None, device: str | None = None
) -> ClickReport:
    """Users leave the queue only after their vectors are in Redis, so a run that dies loses no click."""
    check_cutoff(config, warehouse, cutoff, warehouse.rollout.state().served)
    report, handled, encoders = ClickReport(0, 0, 0, 0, 0, 0, 0), 0, Encoders(config, warehouse, device)
    with connect(config, warehouse) as writer, writer.clicks.lease():
        writer.state()  # refuses another warehouse's queue
        if not warehouse.rollout.state().served:
            log.warning("No model version is served yet. `longhist promote` will encode these users with the rest.")
            writer.clicks.settle(writer.clicks.take())
            return report

        # Encoding is what takes time, so a batch is sized by its users who are due. The others ride along.
        deadline, to_take, to_encode = time.monotonic() + RUN_SECONDS, FIRST_BATCH_USERS, FIRST_BATCH_USERS
        while True:
            started, taken = time.monotonic(), writer.clicks.take(to_take)
            run = start_run(config, warehouse, full=True, cutoff=cutoff)
            users = _until_due(config, warehouse, run, list(taken), to_encode)
            encoded = encode_listed(config, warehouse, run, slots.around(users), encoders, users)
            done = RefreshReport.of(encoded, publish(config, warehouse, ranges=slots.around(users)))
            report = report.plus(done)
            if done.failures:
                return report
            writer.clicks.settle({user: taken[user] for user in users})
            handled += len(users)
            if len(users) == len(taken) < to_take:
                return report
            left = writer.clicks.backlog().users
            if not left or time.monotonic() >= deadline:
                return replace(report, backlog=left if left > handled else 0)
            if due := encoded.encoded // len(run.cutoffs):
                to_encode = max(1, min(int(due * BATCH_SECONDS / (time.monotonic() - started)), GROWTH * to_encode))
            to_take = min(GROWTH * len(users), MAX_BATCH_USERS)


def queued_users(config: Config, warehouse: Warehouse) -> list[str]:
    """For `plan --clicks`. They stay queued: the next click refresh finds them encoded, and publishes them."""
    with connect(config, warehouse) as writer:
        writer.state()  # refuses another warehouse's queue
        return list(writer.clicks.take(MAX_PLANNED_USERS))


def _until_due(config: Config, warehouse: Warehouse, run: Run, users: list[str], limit: int) -> list[str]:
    """The first of `users`, as far as `limit` of them need encoding."""
    if len(users) <= limit:
        return users
    due = {
        user
        for version in run.cutoffs
        for chunk in triage(config, warehouse, run, version, slots.around(users), users)
        for user in chunk.due.users.to_pylist()
    }
    places = [place for place, user in enumerate(users) if user in due]
    return users[: places[limit]] if len(places) > limit else users

"""What a training will read: until when, which users, how much that is, and whether it can teach anything."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.compute as pc

from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.model.inputs.history import NEVER, Ints, from_micros, to_micros
from longhist.model.manifest import Manifest
from longhist.model.training.batches import usable

SAMPLED_ROWS = 1_000_000
HELD_OUT_SHARE = 0.2
HELD_OUT_AT_MOST = timedelta(days=14)
VALIDATION_SHARE = 0.1
VALIDATION_IMPRESSIONS = (200, 200_000)
"""Fewer would tell nothing, and more would cost time and tell no more."""


@dataclass(frozen=True, kw_only=True)
class Period:
    since: datetime | None = None
    """Earlier events are only history: the version that goes on has learned from them."""
    until: datetime | None = None
    all_days: bool = False


@dataclass(frozen=True, kw_only=True)
class Extent:
    first: datetime
    until: datetime
    tokens: int
    """In one epoch."""
    impressions: int
    """Of the validation users too. With no unclicked ones, the engagements."""
    predicts_clicks: bool
    text_width: int
    first_slot: int
    """The users below it are for validation."""
    end_slot: int


def measure(pinned: PinnedTimelines, manifest: Manifest, period: Period, max_tokens: int) -> Extent:
    """Large timelines are judged by a sample of their users. Past `max_tokens`, a sample is all that is trained on."""
    labelled, target = datetime.now(UTC) - manifest.lag, manifest.target_surface
    if period.until and period.until > labelled:
        raise UsageError(f"--until is inside the lag, where clicks still come in. The latest is {labelled:%FT%TZ}.")
    share = min(1.0, SAMPLED_ROWS / max(pinned.rows, 1))
    columns, widths = [np.zeros((5, 0), np.int64)], Counter[int]()
    for chunk in pinned.scan([(0, round(share * slots.SLOTS))]):
        chunk = usable(chunk, manifest)
        on_target = (
            np.asarray(pc.equal(chunk.events["surface"], target)) if target else chunk.engagements(manifest.surfaces)
        )
        slot, clicked = slots.of(chunk.users.to_pylist())[chunk.owner], chunk.click_times != NEVER
        columns.append(np.stack([chunk.times, slot, chunk.tokens(manifest.surfaces), on_target, clicked]))
        widths.update(pc.list_value_length(chunk.events["text_embedding"]).drop_null().to_pylist())
    times, slot, tokens, on_target, clicked = np.concatenate(columns, axis=1)

    is_new = times >= (to_micros(period.since) if period.since else -NEVER)
    shown = (on_target > 0) & (times < to_micros(labelled))
    until = period.until or _end(np.sort(times[shown]), np.sort(times[shown & is_new]), period) or labelled
    used = times < to_micros(until)
    examples = used & is_new & (on_target > 0)
    if not examples.any():
        subject, since = f"impressions on {target}" if target else "events", period.since
        raise JobError(
            f"There are no {subject} {f'from {since:%FT%TZ} to' if since else 'before'} {until:%FT%TZ} to train on. "
            "Run `longhist ingest` and `longhist merge` first."
        )
    labels = clicked[used & (on_target > 0)]
    if target and not labels.any():
        raise JobError(
            f"No impression on {target} is clicked. "
            "Map `clicked`, or add the click log as a source with `impression_id`."
        )

    read = used & np.isin(slot, slot[used & is_new])
    kept = min(1.0, max_tokens * share / tokens[read].sum())
    impressions = examples.sum() / share
    validation = min(VALIDATION_SHARE * kept, VALIDATION_IMPRESSIONS[1] / impressions)
    first_slot = round(validation * slots.SLOTS)
    in_validation = slot[examples] < first_slot
    if share == 1 and (in_validation.sum() < VALIDATION_IMPRESSIONS[0] or in_validation.mean() > 0.5):
        first_slot = 0
    end_slot = round(kept * slots.SLOTS)
    if share == 1:
        epoch = tokens[read & (slot >= first_slot) & (slot < end_slot)].sum()
    else:
        epoch = tokens[read].sum() / share * (end_slot - first_slot) / slots.SLOTS
    if not epoch:
        raise UsageError("model.max_training_tokens is so low that it leaves no user to train on.")
    return Extent(
        first=from_micros(times[used].min()),
        until=until,
        tokens=round(epoch),
        impressions=round(impressions * kept),
        predicts_clicks=bool(target) and not labels.all(),
        text_width=max(widths, key=widths.__getitem__, default=0),
        first_slot=first_slot,
        end_slot=end_slot,
    )


def _end(shown: Ints, new: Ints, period: Period) -> datetime | None:
    """The newest impressions are held out for `evaluate`, but never over half of those that are new."""
    if not len(new):
        return None
    if period.all_days:
        return from_micros(new[-1] + 1)
    newest_share = from_micros(max(shown[int(len(shown) * (1 - HELD_OUT_SHARE))], new[len(new) // 2]))
    return max(newest_share, from_micros(shown[-1]) - HELD_OUT_AT_MOST)

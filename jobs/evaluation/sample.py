"""The held-out impressions that a model is measured on, with their labels and the baseline's features."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tqdm import tqdm

from longhist.jobs.config.evaluate import EvaluateConfig
from longhist.jobs.errors import JobError
from longhist.jobs.evaluation.baseline import EVENT_COLUMNS, ad_rows, built_in_features
from longhist.jobs.evaluation.counting import count_before
from longhist.jobs.evaluation.feature_table import join_features
from longhist.jobs.evaluation.item_counters import ItemCounters, ad_keys
from longhist.model.inputs.history import NEVER, Ints, Timelines, from_micros, to_micros
from longhist.model.inputs.views import request_cutoffs
from longhist.model.manifest import Manifest

log = logging.getLogger(__name__)

Floats = NDArray[np.float64]
Scan = Callable[[], Iterator[Timelines]]
"""Gives the same chunks of users every time, in an order that has nothing to do with who they are."""
Predict = Callable[[Timelines, Ints], NDArray[np.floating]]

MIN_CLICKS = 50
MIN_USERS = 20


class TooFewImpressionsError(JobError):
    """There is too little held-out data for a lift to mean anything."""


@dataclass(frozen=True)
class Sample:
    """CatBoost is fitted on the earlier half of the requests, and measured on the later, which `tested` marks.

    `impressions` has their `chunk` and `row` in the scan, `user` (a number), `has_account`, `history` (events before
    the request), `cutoff` (when the request began) and `clicked`.
    """

    scan: Scan
    impressions: pd.DataFrame
    features: pd.DataFrame
    tested: NDArray[np.bool_]
    without_features: int
    is_capped: bool
    history_tokens: Ints  # in the history of each sampled user who has one, at the end of the period

    @property
    def test(self) -> pd.DataFrame:
        return self.impressions[self.tested]

    def predictions(self, predict: Predict, label: str, *, tested_only: bool = False) -> Floats:
        wanted = self.test if tested_only else self.impressions
        parts = []
        with tqdm(desc=label, total=len(wanted), unit=" impressions", disable=None, leave=False) as progress:
            for timelines, impressions in by_chunk(self.scan, wanted):
                parts.append(np.asarray(predict(timelines, impressions["row"].to_numpy()), np.float64))
                progress.update(len(impressions))
        predictions = np.concatenate(parts)
        if not np.isfinite(predictions).all():
            raise JobError(f"{label}: some predictions are not finite, so the model is damaged. Train it again.")
        return predictions


def draw_sample(scan: Scan, manifest: Manifest, start: datetime, end: datetime, settings: EvaluateConfig) -> Sample:
    """Whole users, as the scan gives them, until there are `max_impressions`."""
    impressions, events, ads, history_tokens = [], [], [], []
    room, users = settings.max_impressions, 0
    for number, timelines in enumerate(scan()):
        rows, cutoffs = _impressions_between(timelines, manifest, to_micros(start), to_micros(end))
        kept = _within_room(timelines.owner[rows], room, settings.max_impressions)
        rows, cutoffs = rows[kept], cutoffs[kept]
        impressions.append(_describe(timelines, rows, cutoffs, users).assign(chunk=number))
        events.append(timelines.events.select(sorted({*settings.join_on, *EVENT_COLUMNS})).take(rows))
        ads.append(np.unique(ad_keys(timelines.events)[ad_rows(timelines, manifest)]))
        history_tokens.append(timelines.total(timelines.tokens(manifest.surfaces) * (timelines.times < to_micros(end))))
        room, users = room - len(rows), users + len(timelines)
        if room <= 0:
            break

    span = f"{manifest.target_surface} from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC"
    if not sum(map(len, impressions)):
        raise TooFewImpressionsError(
            f"There are no held-out impressions on {span}. They must be later than the training data, and older "
            "than the lag. Ingest and merge newer logs, or train with an earlier --until."
        )
    drawn, columns = pd.concat(impressions, ignore_index=True), pa.concat_tables(events)
    if settings.features is None:
        found, tested = drawn, _later_half(drawn, span)
        everyone = _up_to(settings.max_counted_events, scan())
        cutoffs = drawn["cutoff"].to_numpy()
        items = ItemCounters(everyone, manifest.surfaces, columns, cutoffs, np.concatenate(ads), to_micros(start))
        features = built_in_features(by_chunk(scan, drawn), manifest, columns, items)
    else:
        matched, features = join_features(settings.features, columns.select(list(dict.fromkeys(settings.join_on))))
        found = drawn.iloc[matched].reset_index(drop=True)
        tested = _later_half(found, span)
    tokens = np.concatenate(history_tokens)
    return Sample(scan, found, features, tested, len(drawn) - len(found), room <= 0, tokens[tokens > 0])


def by_chunk(scan: Scan, impressions: pd.DataFrame) -> Iterator[tuple[Timelines, pd.DataFrame]]:
    """Each chunk of the scan that has some of a sample's impressions, with those impressions."""
    chunks = impressions["chunk"].to_numpy()
    for number, timelines in zip(range(chunks[-1] + 1), scan(), strict=False):
        if (here := chunks == number).any():
            yield timelines, impressions[here]


def period(impressions: pd.DataFrame) -> tuple[datetime, datetime]:
    return from_micros(impressions["cutoff"].min()), from_micros(impressions["cutoff"].max())


def _impressions_between(timelines: Timelines, manifest: Manifest, start: int, end: int) -> tuple[Ints, Ints]:
    """Their rows, and when their requests began."""
    on_target = np.asarray(pc.equal(timelines.events["surface"], manifest.target_surface))
    rows = np.flatnonzero(on_target & (timelines.times >= start) & (timelines.times < end))
    cutoffs = request_cutoffs(timelines, manifest, rows)[0] if len(rows) else rows
    # The model may have been trained on the first impressions of a request that began before `start`.
    return rows[cutoffs >= start], cutoffs[cutoffs >= start]


def _up_to(events: int, chunks: Iterator[Timelines]) -> Iterator[Timelines]:
    for timelines in chunks:
        yield timelines
        if (events := events - len(timelines.events)) <= 0:
            log.warning("Item counters come from a sample of the users: the rest are past evaluate.max_counted_events.")
            return


def _within_room(owner: Ints, room: int, limit: int) -> NDArray[np.bool_]:
    """The rows of users who start within the room left. One who has a tenth of the limit, a bot, is left out."""
    is_bot = np.bincount(owner)[owner] > max(limit // 10, 10_000)
    earlier = np.r_[0, np.cumsum(~is_bot)][np.searchsorted(owner, owner)]
    return np.asarray(~is_bot & (earlier < room))


def _describe(timelines: Timelines, rows: Ints, cutoffs: Ints, first_user: int) -> pd.DataFrame:
    owner = timelines.owner[rows]
    return pd.DataFrame(
        {
            "row": rows,
            "user": first_user + owner,
            "has_account": np.asarray(pc.starts_with(timelines.users, "puid:"))[owner],
            "history": count_before(timelines.owner, timelines.times, owner, cutoffs),
            "cutoff": cutoffs,
            "clicked": timelines.click_times[rows] != NEVER,
        }
    )


def _later_half(impressions: pd.DataFrame, span: str) -> NDArray[np.bool_]:
    cutoffs = impressions["cutoff"].to_numpy()
    tested = np.asarray(cutoffs >= np.sort(cutoffs)[len(cutoffs) // 2])
    for name, half in (("later", impressions[tested]), ("earlier", impressions[~tested])):
        clicks, users = int(half["clicked"].sum()), half["user"].nunique()
        if min(clicks, len(half) - clicks) < MIN_CLICKS or users < MIN_USERS:
            raise TooFewImpressionsError(
                f"Too few held-out impressions on {span}: their {name} half has {clicks:,} clicked and "
                f"{len(half) - clicks:,} unclicked, from {users:,} users. Each half needs {MIN_CLICKS} of both, from "
                f"{MIN_USERS} users. Ingest and merge newer logs, or train with an earlier --until."
            )
    return tested

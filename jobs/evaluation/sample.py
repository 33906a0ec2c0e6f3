"""The held-out impressions that a model is measured on, with their labels and the baseline's features."""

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
from longhist.jobs.evaluation.counters import count_before, item_log, user_counters, with_item_counters
from longhist.jobs.evaluation.feature_table import join_features
from longhist.model.inputs.history import NEVER, Ints, Timelines, from_micros, to_micros
from longhist.model.inputs.views import request_cutoffs
from longhist.model.manifest import Manifest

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

    @property
    def test(self) -> pd.DataFrame:
        return self.impressions[self.tested]

    def predictions(self, predict: Predict, label: str, *, tested_only: bool = False) -> Floats:
        wanted = self.test if tested_only else self.impressions
        chunks, rows = wanted["chunk"].to_numpy(), wanted["row"].to_numpy()
        predictions = np.empty(len(wanted))
        with tqdm(desc=label, total=len(wanted), unit=" impressions", disable=None, leave=False) as progress:
            for number, timelines in zip(range(chunks[-1] + 1), self.scan(), strict=False):
                if (here := chunks == number).any():
                    predictions[here] = predict(timelines, rows[here])
                    progress.update(here.sum())
        if not np.isfinite(predictions).all():
            raise JobError(f"{label}: some predictions are not finite, so the model is damaged. Train it again.")
        return predictions


def draw_sample(scan: Scan, manifest: Manifest, start: datetime, end: datetime, settings: EvaluateConfig) -> Sample:
    """Whole users, as the scan gives them, until there are `max_impressions`."""
    impressions, counters, keys, logs = [], [], [], []
    room, users = settings.max_impressions, 0
    ads = [name for name, kind in manifest.surfaces.items() if kind == "ads"]
    for number, timelines in enumerate(scan()):
        on_target = _rows_on(timelines, [str(manifest.target_surface)])
        rows = on_target[
            (timelines.times[on_target] >= to_micros(start)) & (timelines.times[on_target] < to_micros(end))
        ]
        cutoffs = request_cutoffs(timelines, manifest, rows)[0] if len(rows) else rows
        # The model may have been trained on the first impressions of a request that began before `start`.
        kept = (cutoffs >= to_micros(start)) & _within_room(timelines.owner[rows], room, settings.max_impressions)
        rows, cutoffs = rows[kept], cutoffs[kept]
        impressions.append(_describe(timelines, rows, cutoffs, users).assign(chunk=number))
        keys.append(timelines.events.select(list({*settings.join_on, "item_id"})).take(rows))
        if settings.features is None:
            counters.append(user_counters(timelines, rows, cutoffs, on_target, _rows_on(timelines, ads)))
            logs.append(item_log(timelines, on_target, to_micros(start)))
        room, users = room - len(rows), users + len(timelines)
        if room <= 0:
            break

    span = f"{manifest.target_surface} from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC"
    if not sum(map(len, impressions)):
        raise TooFewImpressionsError(
            f"There are no held-out impressions on {span}. They must be later than the training data, and older "
            "than the lag. Ingest and merge newer logs, or train with an earlier --until."
        )
    drawn, identity = pd.concat(impressions, ignore_index=True), pa.concat_tables(keys)
    if settings.features is None:
        all_counters, cutoffs = pd.concat(counters, ignore_index=True), drawn["cutoff"].to_numpy()
        found, features = drawn, with_item_counters(all_counters, pd.concat(logs), identity["item_id"], cutoffs)
    else:
        matched, features = join_features(settings.features, identity.select(list(dict.fromkeys(settings.join_on))))
        found = drawn.iloc[matched].reset_index(drop=True)
    tested = found["cutoff"].to_numpy() >= np.sort(found["cutoff"])[len(found) // 2]
    _require_enough(found, tested, span)
    return Sample(scan, found, features, tested, len(drawn) - len(found), is_capped=room <= 0)


def period(impressions: pd.DataFrame) -> tuple[datetime, datetime]:
    return from_micros(impressions["cutoff"].min()), from_micros(impressions["cutoff"].max())


def _rows_on(timelines: Timelines, surfaces: list[str]) -> Ints:
    return np.flatnonzero(pc.is_in(timelines.events["surface"], pa.array(surfaces)))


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


def _require_enough(impressions: pd.DataFrame, tested: NDArray[np.bool_], span: str) -> None:
    for name, half in (("later", impressions[tested]), ("earlier", impressions[~tested])):
        clicks, users = int(half["clicked"].sum()), half["user"].nunique()
        if min(clicks, len(half) - clicks) < MIN_CLICKS or users < MIN_USERS:
            raise TooFewImpressionsError(
                f"Too few held-out impressions on {span}: their {name} half has {clicks:,} clicked and "
                f"{len(half) - clicks:,} unclicked, from {users:,} users. Each half needs {MIN_CLICKS} of both, from "
                f"{MIN_USERS} users. Ingest and merge newer logs, or train with an earlier --until."
            )

"""The built-in baseline: what a ranker's team would count by hand, as it stood when each request began."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from longhist.model.inputs.history import HOUR, Ints, Timelines

PRIOR_IMPRESSIONS = 4


def user_counters(timelines: Timelines, rows: Ints, cutoffs: Ints, on_target: Ints, on_ads: Ints) -> pd.DataFrame:
    """For the impressions at `rows`: their context, and their user's counts."""
    events, owner = timelines.events, timelines.owner
    user_and_item = pd.factorize(hashes(events["item_id"]))[0] * len(timelines) + owner

    def counts(name: str, key: Ints, among: Ints, window: int | None = None) -> dict[str, np.ndarray]:
        def up_to(times: Ints) -> Ints:
            total = count_before(key[among], times[among], key[rows], cutoffs)
            return total - count_before(key[among], times[among], key[rows], cutoffs - window) if window else total

        return _with_rate(name, up_to(timelines.times), up_to(timelines.click_times))

    context = {
        "hour": timelines.times[rows] // HOUR % 24,
        "position": np.asarray(pc.fill_null(events["position"].take(rows), 0)),
        "page": hashes(events["page"].take(rows)),
        "device": hashes(events["device"].take(rows)),
    }
    return pd.DataFrame(
        context
        | counts("user", owner, on_target)
        | counts("user, last day", owner, on_target, 24 * HOUR)
        | counts("user, last hour", owner, on_target, HOUR)
        | counts("user, all ads", owner, on_ads)
        | counts("user and item", user_and_item, on_ads)
    )


def item_log(timelines: Timelines, on_target: Ints, start: int) -> pd.DataFrame:
    """Impressions by item, time and time of click. Those before `start` are merged, since no request looks closer."""
    log = pd.DataFrame(
        {
            "item": hashes(timelines.events["item_id"].take(on_target)),
            "time": np.maximum(timelines.times[on_target], start - 1),
            "click_time": np.maximum(timelines.click_times[on_target], start - 1),
        }
    )
    return log.value_counts(sort=False).reset_index()


def with_item_counters(
    counters: pd.DataFrame, log: pd.DataFrame, items: pa.ChunkedArray, cutoffs: Ints
) -> pd.DataFrame:
    """Add what needs every chunk of users: items' counts, and pages and devices numbered by how common they are."""
    asked, logged = np.split(pd.factorize(np.r_[hashes(items), log["item"]])[0], [len(items)])
    shown, clicks = (
        count_before(logged, log[time].to_numpy(), asked, cutoffs, log["count"].to_numpy())
        for time in ("time", "click_time")
    )
    numbered = {name: counters[name].value_counts().index.get_indexer(counters[name]) for name in ("page", "device")}
    return counters.assign(**numbered, **_with_rate("item", shown, clicks))


def count_before(keys: Ints, times: Ints, asked_keys: Ints, cutoffs: Ints, weights: Ints | None = None) -> Ints:
    """For each key asked, how many rows have that key and a time strictly before its cutoff."""
    scale = np.unique(cutoffs)
    span = len(scale) + 1
    rows = keys * span + np.searchsorted(scale, times, "right")
    order = np.argsort(rows)
    totals = np.arange(len(rows) + 1) if weights is None else np.r_[0, np.cumsum(weights[order])]
    first = np.searchsorted(rows[order], asked_keys * span)
    last = np.searchsorted(rows[order], asked_keys * span + np.searchsorted(scale, cutoffs), "right")
    return np.asarray(totals[last] - totals[first])


def hashes(text: pa.ChunkedArray) -> Ints:
    encoded = pc.fill_null(text, "").combine_chunks().dictionary_encode()
    distinct = pd.util.hash_array(encoded.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return np.asarray(distinct.view(np.int64)[np.asarray(encoded.indices)])


def _with_rate(name: str, shown: Ints, clicks: Ints) -> dict[str, np.ndarray]:
    """A rate with no impressions behind it is missing, which CatBoost tells apart from any number."""
    rate = np.where(shown > 0, (clicks + 1) / (shown + PRIOR_IMPRESSIONS), np.nan)
    return {f"impressions: {name}": shown.astype(np.float32), f"click rate: {name}": rate.astype(np.float32)}

"""The built-in baseline: context, item counters from everyone, and the sampled users' own counters."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.evaluation.counting import hashes
from longhist.jobs.evaluation.item_counters import ItemCounters
from longhist.jobs.evaluation.user_counters import LONG_TERM, RECENT, user_counters
from longhist.model.inputs.history import HOUR, TOKENS_PER_EVENT, Ints, Timelines, micros_of
from longhist.model.manifest import Manifest

EVENT_COLUMNS = ("timestamp", "surface", "item_id", "position", "page", "device")


def ad_rows(timelines: Timelines, manifest: Manifest) -> Ints:
    return np.flatnonzero(timelines.tokens(manifest.surfaces) == TOKENS_PER_EVENT["ads"])


def built_in_features(
    chunks: Iterable[tuple[Timelines, pd.DataFrame]], manifest: Manifest, events: pa.Table, items: ItemCounters
) -> pd.DataFrame:
    """`chunks` has the sampled users with their impressions, and `events` those impressions' `EVENT_COLUMNS`."""
    counters = []
    for timelines, impressions in chunks:
        rows, ads = impressions["row"].to_numpy(), ad_rows(timelines, manifest)
        rates = np.zeros(len(timelines.events))
        rates[ads] = items.rates_at_start(timelines, ads)
        rates[rows] = items.click_rates[impressions.index]
        counters.append(user_counters(timelines, manifest, rows, impressions["cutoff"].to_numpy(), rates))
    context = {
        "hour": micros_of(events["timestamp"]) // HOUR % 24,
        "position": np.asarray(pc.fill_null(events["position"], 0)),
        "page": _ranked_by_frequency(events["page"]),
        "device": _ranked_by_frequency(events["device"]),
    }
    features = pd.concat([pd.DataFrame(context), items.features, pd.concat(counters, ignore_index=True)], axis=1)
    return features.loc[:, features.min() < features.max()]


def without_long_term(features: pd.DataFrame) -> list[str]:
    return [name for name in features if not name.startswith(LONG_TERM)]


def without_user_counters(features: pd.DataFrame) -> list[str]:
    return [name for name in features if not name.startswith((RECENT, LONG_TERM))]


def _ranked_by_frequency(text: pa.ChunkedArray) -> Ints:
    values = pd.Series(hashes(text))
    return np.asarray(values.value_counts().index.get_indexer(values))

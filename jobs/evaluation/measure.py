"""From a sample and some predictions to a report."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pandas as pd

from longhist.jobs.config.evaluate import EvaluateConfig
from longhist.jobs.evaluation.baseline import without_user_counters
from longhist.jobs.evaluation.metrics import Lift, lift, quality
from longhist.jobs.evaluation.ranker import Rankers
from longhist.jobs.evaluation.report import SUSPICIOUS_AUC, HistoryRead, Report
from longhist.jobs.evaluation.sample import Floats, Sample, period
from longhist.model.inputs.history import to_micros
from longhist.model.manifest import Manifest

log = logging.getLogger(__name__)

HISTORY_EDGES = (0, 10, 30, 100, 300, 1000, 3000)
TIME_SLICES = 3
MIN_CLICKS_IN_A_SLICE = 20
MIN_USERS_IN_A_SLICE = 10
ARCHITECTURES = {
    "ceiling": "Full history at request time",
    "split": "Cached vector and recent events",
    "runtime_only": "Recent events only",
    "no_aware": "Cached vector only (NoAware)",
}


@dataclass(frozen=True)
class Predictions:
    served: Floats
    by_tokens_read: Mapping[int, Floats] = field(default_factory=dict)  # from shorter histories; 0 is no vector
    by_vector_age: Mapping[timedelta, Floats] = field(default_factory=dict)  # for the later half only
    by_model_age: Mapping[timedelta, Floats] = field(default_factory=dict)  # of versions trained this much earlier
    by_architecture: Mapping[str, Floats] = field(default_factory=dict)


def measure(rankers: Rankers, manifest: Manifest, settings: EvaluateConfig, predictions: Predictions) -> Report:
    log.info("Fitting CatBoost with and without the prediction")
    sample, test, ranker = rankers.sample, rankers.sample.test, rankers.fit(predictions.served)
    before, after = rankers.fit().probabilities, ranker.probabilities
    overall, baseline = lift(test, before, after), quality(test, before)

    def lifts(slices: Mapping[str, pd.Series]) -> dict[str, Lift]:
        return {
            name: lift(test[rows], before[:, rows], after[:, rows])
            for name, rows in slices.items()
            if test["clicked"][rows].sum() >= MIN_CLICKS_IN_A_SLICE
            and test["user"][rows].nunique() >= MIN_USERS_IN_A_SLICE
        }

    # A ranker in production is not fitted again as its vectors age, so this one is not either.
    aged = {_duration(age): lift(test, before, ranker.given(older)) for age, older in predictions.by_vector_age.items()}
    older_versions = {
        f"{_duration(age)} older": lift(test, after, rankers.fit(older).probabilities)
        for age, older in predictions.by_model_age.items()
    }
    by_history_read = _by_history_read(rankers, manifest, predictions)
    ablated = {name: rankers.fit(other).probabilities for name, other in predictions.by_architecture.items()}
    ablated |= {manifest.variant.architecture: after} if ablated else {}
    ablations = {name: lift(test, before, ablated[name]) for name in ARCHITECTURES if name in ablated}
    has_ceiling = {"ceiling", "split"} <= ablations.keys() and ablations["ceiling"].low > 0
    vector_adds = by_history_read[-1].vector_adds if by_history_read else None
    if {"runtime_only", "split"} <= ablated.keys():
        vector_adds = lift(test, ablated["runtime_only"], ablated["split"])
    return Report(
        model_version=manifest.model_version,
        surface=str(manifest.target_surface),
        trained_until=manifest.trained_until,
        fitted_on=period(sample.impressions[~sample.tested]),
        tested_on=period(test),
        baseline_features=settings.features.rpartition("/")[2] if settings.features else "built-in counters",
        vector_adds=vector_adds,
        lift=overall,
        baseline=baseline,
        with_model=quality(test, after),
        by_history_read=by_history_read,
        in_place_of_counters={} if settings.features else _in_place_of_counters(rankers, predictions),
        by_history=lifts(_history_slices(test)),
        by_identity=lifts({"Account": test["has_account"], "Device": ~test["has_account"]}),
        by_vector_age={_duration(manifest.lag): overall} | aged if aged else {},
        by_time_since_training=lifts(_time_slices(test, manifest)),
        older_versions=older_versions,
        ablations=ablations,
        share_of_ceiling=ablations["split"].percent / ablations["ceiling"].percent if has_ceiling else None,
        importances=ranker.importances(),
        notes=_notes(sample, baseline.auc),
    )


def _by_history_read(rankers: Rankers, manifest: Manifest, predictions: Predictions) -> list[HistoryRead]:
    read = {**predictions.by_tokens_read, manifest.max_tokens: predictions.served}
    if 0 not in read:
        return []
    test, before, no_vector = rankers.sample.test, rankers.fit().probabilities, rankers.fit(read.pop(0)).probabilities
    return [
        HistoryRead(
            max_tokens=limit,
            tokens_per_user=float(np.minimum(rankers.sample.history_tokens, limit).mean()),
            lift=lift(test, before, rankers.fit(prediction).probabilities),
            vector_adds=lift(test, no_vector, rankers.fit(prediction).probabilities),
        )
        for limit, prediction in read.items()
    ]


def _in_place_of_counters(rankers: Rankers, predictions: Predictions) -> dict[str, Lift]:
    """On top of counters a model may add little, and yet do the same work as they do."""
    columns = without_user_counters(rankers.sample.features)
    rivals = {"The user counters": rankers.fit(), "The model": rankers.fit(predictions.served, columns)}
    if 0 in predictions.by_tokens_read:
        rivals["The model, with no vector"] = rankers.fit(predictions.by_tokens_read[0], columns)
    before = rankers.fit(None, columns).probabilities
    return {name: lift(rankers.sample.test, before, ranker.probabilities) for name, ranker in rivals.items()}


def _history_slices(test: pd.DataFrame) -> dict[str, pd.Series]:
    return {
        f"{low:,} to {high - 1:,}" if high < np.inf else f"{low:,} or more": test["history"].between(low, high - 1)
        for low, high in pairwise([*HISTORY_EDGES, np.inf])
    }


def _time_slices(test: pd.DataFrame, manifest: Manifest) -> dict[str, pd.Series]:
    age = pd.to_timedelta(test["cutoff"] - to_micros(manifest.trained_until or manifest.created_at), "us")
    edges = [age.min() + (age.max() - age.min()) * part / TIME_SLICES for part in range(TIME_SLICES + 1)]
    return {f"{_duration(low)} to {_duration(high)}": age.between(low, high) for low, high in pairwise(edges)}


def _notes(sample: Sample, baseline_auc: float) -> list[str]:
    notes = []
    if sample.is_capped:
        notes.append(f"A random sample of users stands for the rest: {len(sample.impressions):,} impressions.")
    if sample.without_features:
        notes.append(f"{sample.without_features:,} impressions are left out: the feature table lacks them.")
    if baseline_auc > SUSPICIOUS_AUC:
        notes.append("The baseline is nearly perfect, so one of its features probably holds the label.")
    return notes


def _duration(age: timedelta) -> str:
    unit = "day" if age >= timedelta(days=1) else "hour"
    count = round(age / timedelta(**{f"{unit}s": 1}), 1)
    return f"{count:g} {unit}{'s' * (count != 1)}"

"""From a sample and some predictions to a report."""

import logging
from collections.abc import Mapping
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pandas as pd

from longhist.jobs.config.evaluate import EvaluateConfig
from longhist.jobs.evaluation.metrics import Lift, lift, quality
from longhist.jobs.evaluation.ranker import Ranker
from longhist.jobs.evaluation.report import SUSPICIOUS_AUC, Report
from longhist.jobs.evaluation.sample import Floats, Sample, period
from longhist.model.manifest import Manifest

log = logging.getLogger(__name__)

HISTORY_EDGES = (0, 10, 30, 100, 300, 1000, 3000)
MIN_CLICKS_IN_A_SLICE = 20
MIN_USERS_IN_A_SLICE = 10
ARCHITECTURES = {
    "ceiling": "Full history at request time",
    "split": "Cached vector and recent events",
    "runtime_only": "Recent events only",
    "no_aware": "Cached vector only (NoAware)",
}


def measure(
    sample: Sample,
    manifest: Manifest,
    settings: EvaluateConfig,
    prediction: Floats,
    aged: Mapping[timedelta, Floats],
    variants: Mapping[str, Floats],
) -> Report:
    """`aged` has predictions for the later half from older vectors; `variants`, those of other architectures."""
    log.info("Fitting CatBoost with and without the prediction")
    test, ranker = sample.test, Ranker(sample, settings.catboost, prediction)
    before, after = Ranker(sample, settings.catboost).probabilities(), ranker.probabilities()
    overall, baseline = lift(test, before, after), quality(test, before)

    def lifts(slices: Mapping[str, pd.Series]) -> dict[str, Lift]:
        return {
            name: lift(test[rows], before[:, rows], after[:, rows])
            for name, rows in slices.items()
            if test["clicked"][rows].sum() >= MIN_CLICKS_IN_A_SLICE
            and test["user"][rows].nunique() >= MIN_USERS_IN_A_SLICE
        }

    by_history = {
        f"{low:,} to {high - 1:,}" if high < np.inf else f"{low:,} or more": test["history"].between(low, high - 1)
        for low, high in pairwise([*HISTORY_EDGES, np.inf])
    }
    # A ranker in production is not fitted again as its vectors age, so this one is not either.
    by_age = {_duration(age): lift(test, before, ranker.probabilities(older)) for age, older in aged.items()}
    rankers = {name: Ranker(sample, settings.catboost, other).probabilities() for name, other in variants.items()}
    rankers |= {manifest.variant.architecture: after} if variants else {}
    ablations = {name: lift(test, before, rankers[name]) for name in ARCHITECTURES if name in rankers}
    has_ceiling = "ceiling" in ablations and ablations["ceiling"].low > 0
    return Report(
        model_version=manifest.model_version,
        surface=str(manifest.target_surface),
        trained_until=manifest.trained_until,
        fitted_on=period(sample.impressions[~sample.tested]),
        tested_on=period(test),
        baseline_features=settings.features.rpartition("/")[2] if settings.features else "built-in counters",
        lift=overall,
        baseline=baseline,
        with_model=quality(test, after),
        by_history=lifts(by_history),
        by_identity=lifts({"Account": test["has_account"], "Device": ~test["has_account"]}),
        by_vector_age={_duration(manifest.lag): overall} | by_age if aged else {},
        ablations=ablations,
        vector_adds=lift(test, rankers["runtime_only"], rankers["split"]) if "runtime_only" in rankers else None,
        share_of_ceiling=ablations["split"].percent / ablations["ceiling"].percent if has_ceiling else None,
        importances=ranker.importances(),
        notes=_notes(sample, baseline.auc),
    )


def _notes(sample: Sample, baseline_auc: float) -> list[str]:
    notes = {
        f"A random sample of users stands for the rest: {len(sample.impressions):,} impressions.": sample.is_capped,
        f"{sample.without_features:,} impressions are left out: the feature table lacks them.": sample.without_features,
        "The baseline is nearly perfect, so one of its features probably holds the label.": baseline_auc
        > SUSPICIOUS_AUC,
    }
    return [note for note, applies in notes.items() if applies]


def _duration(age: timedelta) -> str:
    unit = "day" if age >= timedelta(days=1) else "hour"
    count = age / timedelta(**{f"{unit}s": 1})
    return f"{count:.4g} {unit}{'s' * (count != 1)}"

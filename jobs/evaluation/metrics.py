"""Equation 6 with its interval, and the usual measures of a click model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from longhist.jobs.evaluation.sample import Floats
from longhist.model.inputs.history import Ints

RESAMPLES = 2000
MAX_GROUPS = 2000
CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Lift:
    """The log loss saved, as a percentage of the clicks, with a 95% interval."""

    percent: float
    low: float
    high: float
    impressions: int
    clicks: int
    users: int

    @property
    def verdict(self) -> str:
        if self.low > 0:
            return "The model improves the ranker."
        return "The model makes the ranker worse." if self.high < 0 else "The lift cannot be told from zero."

    def __str__(self) -> str:
        return f"{self.percent:+.2f} (95% interval {self.low:+.2f} to {self.high:+.2f})"


@dataclass(frozen=True)
class Quality:
    """`calibration` has the mean prediction and the click rate of each tenth of the impressions, by prediction."""

    log_loss: float
    auc: float
    predicted_over_actual: float
    calibration: list[tuple[float, float]]


def lift(impressions: pd.DataFrame, before: Floats, after: Floats) -> Lift:
    """`before` and `after` have a row of probabilities for each of a ranker's fits, and their mean is the ranker's.

    Each fit left out a share of the users, so the fits' disagreement is a jackknife estimate of the error in fitting.
    Without it in the interval, a feature of pure noise seems to matter one time in five.
    """
    clicked = impressions["clicked"].to_numpy()
    by_fit = 100 * (log_losses(clicked, before) - log_losses(clicked, after)).sum(1) / clicked.sum()
    saved = log_losses(clicked, before.mean(0)) - log_losses(clicked, after.mean(0))
    return lift_from_losses(impressions, saved, fitting_error=float(np.sqrt((len(by_fit) - 1) * by_fit.var())))


def lift_from_losses(impressions: pd.DataFrame, saved: Floats, fitting_error: float = 0) -> Lift:
    """`saved` is the log loss saved on each impression."""
    clicked, (user, users) = impressions["clicked"].to_numpy(), pd.factorize(impressions["user"])
    percent, low, high = percentage(user, saved, clicked)
    below, above = np.hypot([percent - low, high - percent], 1.96 * fitting_error).tolist()
    return Lift(percent, percent - below, percent + above, len(clicked), int(clicked.sum()), len(users))


def percentage(user: Ints, part: Floats, whole: Floats) -> tuple[float, float, float]:
    """One sum as a percentage of another, with a 95% interval. Users are resampled: one user's rows are correlated."""
    # Users come in random order, so resampling groups of them gives the same interval for less work.
    parts, wholes = (np.bincount(user % MAX_GROUPS, values) for values in (part, whole))
    drawn = np.random.default_rng(0).integers(0, len(parts), (RESAMPLES, len(parts)))
    low, high = np.percentile(100 * parts[drawn].sum(1) / wholes[drawn].sum(1).clip(1), [2.5, 97.5]).tolist()
    return float(100 * parts.sum() / wholes.sum()), low, high


def quality(impressions: pd.DataFrame, by_fit: Floats) -> Quality:
    clicked, probability = impressions["clicked"].to_numpy(), by_fit.mean(0)
    clicks, ranks = int(clicked.sum()), pd.Series(probability).rank().to_numpy()
    tenths = np.array_split(np.argsort(probability, kind="stable"), CALIBRATION_BINS)
    return Quality(
        log_loss=float(log_losses(clicked, probability).mean()),
        auc=float((ranks[clicked].mean() - (clicks + 1) / 2) / (len(clicked) - clicks)),
        predicted_over_actual=float(probability.sum() / clicks),
        calibration=[(float(probability[rows].mean()), float(clicked[rows].mean())) for rows in tenths],
    )


def log_losses(clicked: np.ndarray, probability: Floats) -> Floats:
    return np.asarray(-np.log(np.where(clicked, probability, 1 - probability).clip(1e-15)))

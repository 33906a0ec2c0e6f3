"""Equation 6 with its interval, and the usual measures of a click model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from longhist.jobs.evaluation.sample import Floats

RESAMPLES = 2000
MOST_GROUPS = 2000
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

    The interval has two parts. Users are resampled, since one user's impressions rise and fall together. And each fit
    left out a share of the users, so the fits' disagreement is a jackknife estimate of the luck in fitting. Without
    that part a feature of pure noise seems to matter one time in five.
    """
    clicked, (user, users) = impressions["clicked"].to_numpy(), pd.factorize(impressions["user"])
    # Users come in no order that matters, so resampling groups of them gives the same interval for less work.
    group = user % MOST_GROUPS
    saved = np.bincount(group, _losses(clicked, before.mean(0)) - _losses(clicked, after.mean(0)))
    clicks = np.bincount(group, clicked)
    drawn = np.random.default_rng(0).integers(0, len(saved), (RESAMPLES, len(saved)))
    resampled = 100 * saved[drawn].sum(1) / clicks[drawn].sum(1).clip(1)
    by_fit = 100 * (_losses(clicked, before) - _losses(clicked, after)).sum(1) / clicks.sum()
    percent = float(100 * saved.sum() / clicks.sum())
    luck = 1.96 * np.sqrt((len(by_fit) - 1) * by_fit.var())
    below, above = np.hypot(np.percentile(resampled, [2.5, 97.5]) - percent, luck).tolist()
    return Lift(percent, percent - below, percent + above, len(clicked), int(clicks.sum()), len(users))


def quality(impressions: pd.DataFrame, by_fit: Floats) -> Quality:
    clicked, probability = impressions["clicked"].to_numpy(), by_fit.mean(0)
    clicks, ranks = int(clicked.sum()), pd.Series(probability).rank().to_numpy()
    tenths = np.array_split(np.argsort(probability, kind="stable"), CALIBRATION_BINS)
    return Quality(
        log_loss=float(_losses(clicked, probability).mean()),
        auc=float((ranks[clicked].mean() - (clicks + 1) / 2) / (len(clicked) - clicks)),
        predicted_over_actual=float(probability.sum() / clicks),
        calibration=[(float(probability[rows].mean()), float(clicked[rows].mean())) for rows in tenths],
    )


def _losses(clicked: np.ndarray, probability: Floats) -> Floats:
    return np.asarray(-np.log(np.where(clicked, probability, 1 - probability).clip(1e-15)))

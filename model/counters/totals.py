"""Running totals over a pass's tokens, from which any window's counts are one subtraction."""

import numpy as np
from numpy.typing import NDArray

from longhist.model.counters.population import Statistics
from longhist.model.inputs.history import Ints
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import CLICKED, ORGANIC, Tokens

Doubles = NDArray[np.float64]

TOKEN_BITS = 26
"""A key above a token's number makes one integer, so one sort puts each key's tokens together and in order."""
TOKEN_MASK = (1 << TOKEN_BITS) - 1
MARKS = 4
ROWS_WORTH_GROUPING = 16
"""For each range."""


def marks(statistics: Statistics, tokens: Tokens, items: Ints) -> Doubles:
    """What each of the tokens `items` counts for: an impression, a click, an organic event, and a surprise."""
    role = tokens.role[items]
    is_ad = role != ORGANIC
    return np.stack([is_ad, role == CLICKED, ~is_ad, is_ad * surprises(statistics, tokens, items)], 1, dtype=np.float64)


def surprises(statistics: Statistics, tokens: Tokens, ads: Ints) -> Floats:
    """The click minus the item's click rate. It tells a user who clicks much from one who is shown good ads."""
    return np.asarray((tokens.role[ads] == CLICKED) - statistics.click_rates(statistics.item_rows[tokens.event[ads]]))


def is_engagement(tokens: Tokens, items: Ints) -> NDArray[np.bool_]:
    return np.asarray((tokens.role[items] == ORGANIC) | (tokens.role[items] == CLICKED))


def running(values: NDArray[np.floating]) -> Doubles:
    """Row `i` is the sum of the first `i` rows."""
    totals = np.zeros((len(values) + 1, values.shape[1]))
    totals[1:] = values  # casting while it adds would take three times as long
    return totals.cumsum(0, out=totals)


def sums(values: NDArray[np.floating], start: Ints, stop: Ints) -> Doubles:
    """Of each range of rows."""
    if len(values) > ROWS_WORTH_GROUPING * (len(start) + 8):
        # Rows that no range divides are summed first, since a running total costs several times as much.
        edges = np.unique(np.concatenate([[0, len(values)], start, stop]))
        values = np.add.reduceat(values, edges[:-1], 0, np.float64)
        start, stop = edges.searchsorted(start), edges.searchsorted(stop)
    so_far = running(values)
    return so_far[stop] - so_far[start]


def factor_sums(statistics: Statistics, tokens: Tokens, items: Ints, start: Ints, stop: Ints) -> Doubles:
    """For each range of `items`, the sum of the factors of those that were engaged with."""
    engaged = np.flatnonzero(is_engagement(tokens, items))
    factors = statistics.factors(statistics.item_rows[tokens.event[items[engaged]]])
    return sums(factors, engaged.searchsorted(start), engaged.searchsorted(stop))


def scaled(counts: Doubles, statistics: Statistics) -> Doubles:
    """Sums of marks as a network can read them, each 0 for no events: two sizes, and two log odds ratios.

    One sets the clicks against everyone's click rate, and the other against those of the items that were shown. Each
    is smoothed by the impressions that it takes to expect one click.
    """
    (shown, clicks, organic, surprise), mean = counts.T, statistics.population.mean_click_rate
    prior = 1 / min(mean, 1 - mean)

    def log_odds(clicks: Doubles) -> Doubles:
        return np.asarray(np.log((clicks + prior * mean) / (shown - clicks + prior * (1 - mean))))

    odds = log_odds(clicks)
    ratios = [odds - log_odds(shown * mean), odds - log_odds(clicks - surprise)]
    return np.stack([np.log1p(shown) / 2, np.log1p(clicks + organic) / 2, *ratios], 1)

"""How a user's clicks depart from everyone's, by the kind of item that was shown.

One user follows the crowd and another goes against it; one clicks what is well known, and another what is rare. So each
window's surprises are regressed on its items' traits, one at a time, and a banner is read off those lines.
Unlike a sum over engagements, this learns from the ads that were ignored too.
"""

import numpy as np

from longhist.model.counters import totals
from longhist.model.counters.population import Statistics
from longhist.model.counters.totals import Doubles
from longhist.model.inputs.history import Ints
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import ORGANIC, Tokens
from longhist.model.manifest import TRAITS


def fit(statistics: Statistics, tokens: Tokens, items: Ints, start: Ints, stop: Ints) -> Doubles:
    """For each range of `items`: each trait's mean, and then each trait's slope. All are 0 with no ads."""
    ads = _Ads(statistics, tokens, items, start, stop)
    traits = statistics.traits(ads.rows)
    means, covariances = ads.means_and_covariances(traits)
    squares = totals.sums(traits * traits, ads.start, ads.stop) - ads.count * means**2
    # One Newton step of a logistic regression, under a prior of about 1.
    return np.concatenate([means, covariances / (ads.click_variance * squares + 1)], 1)


def predict(fits: Floats | Doubles, view: Ints, traits: Floats) -> Floats:
    """The surprise that each banner's view expects of it, by each trait."""
    own = fits.astype(np.float32)[view if len(fits) > 1 else [0]]
    return np.asarray(2 * own[:, TRAITS:] * (traits - own[:, :TRAITS]))


def of_factors(statistics: Statistics, tokens: Tokens, items: Ints, start: Ints, stop: Ints) -> Doubles:
    """Too many to fit from a few ads, so they grow with the evidence, as a z-score does."""
    ads = _Ads(statistics, tokens, items, start, stop)
    _, covariances = ads.means_and_covariances(statistics.factors(ads.rows))
    return np.asarray(covariances / np.sqrt(ads.click_variance * ads.count + 2.5))


class _Ads:
    """The impressions among `items`, and each range as a range of those."""

    def __init__(self, statistics: Statistics, tokens: Tokens, items: Ints, start: Ints, stop: Ints) -> None:
        ads, rate = np.flatnonzero(tokens.role[items] != ORGANIC), statistics.population.mean_click_rate
        self.rows, self.click_variance = statistics.item_rows[tokens.event[items[ads]]], rate * (1 - rate)
        self.start, self.stop = ads.searchsorted(start), ads.searchsorted(stop)
        self.count = (self.stop - self.start).clip(1)[:, None]
        self._surprises = totals.surprises(statistics, tokens, items[ads])[:, None]

    def means_and_covariances(self, values: Floats) -> tuple[Doubles, Doubles]:
        """For each range and column: the mean, and the sum of the surprises times the distances from it."""
        x, y, xy = (totals.sums(v, self.start, self.stop) for v in (values, self._surprises, values * self._surprises))
        return x / self.count, xy - x * y / self.count

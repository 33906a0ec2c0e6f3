"""How a user's clicks depart from everyone's, by the kind of item that was shown.

One user follows the crowd and another goes against it; one clicks what is well known, and another what is rare. So each
window's surprises are regressed on its items' traits and factors, one at a time, and a banner is read off those lines.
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

PREDICTIONS = TRAITS + 1


def fit(statistics: Statistics, tokens: Tokens, items: Ints, start: Ints, stop: Ints) -> Doubles:
    """For each range of `items`: each trait's mean, each trait's slope, and each factor's. All are 0 with no ads."""
    ads = np.flatnonzero(tokens.role[items] != ORGANIC)
    rows, surprise = statistics.item_rows[tokens.event[items[ads]]], totals.surprises(statistics, tokens, items[ads])
    traits, start, stop = statistics.traits(rows), ads.searchsorted(start), ads.searchsorted(stop)
    x, y = np.concatenate([traits, statistics.factors(rows)], 1), surprise[:, None]
    sum_x, sum_y, sum_xy, sum_xx = (totals.sums(values, start, stop) for values in (x, y, x * y, traits * traits))

    count, rate = (stop - start).clip(1)[:, None], statistics.population.mean_click_rate
    means, covariances = sum_x[:, :TRAITS] / count, sum_xy - sum_x * sum_y / count
    # One Newton step of a logistic regression, under a prior of about 1.
    of_traits = covariances[:, :TRAITS] / (rate * (1 - rate) * (sum_xx - count * means**2) + 1)
    # There are too many factors for that, so theirs grow with the evidence, as a z-score does.
    of_factors = covariances[:, TRAITS:] / np.sqrt(rate * (1 - rate) * count + 2.5)
    return np.concatenate([means, of_traits, of_factors], 1)


def predict(fits: Floats | Doubles, view: Ints, traits: Floats, factors: Floats) -> Floats:
    """The surprise that each banner's view expects of it: by each trait, and by all the factors together."""
    own = fits.astype(np.float32)[view if len(fits) > 1 else [0]]
    means, of_traits, of_factors = own[:, :TRAITS], own[:, TRAITS : 2 * TRAITS], own[:, 2 * TRAITS :]
    by_factors = np.arcsinh(4 * np.einsum("nf,nf->n", of_factors, factors))
    return np.concatenate([2 * of_traits * (traits - means), by_factors[:, None]], 1)

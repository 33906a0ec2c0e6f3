"""The built-in baseline's item features: how all users had treated an item when a request began."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from longhist.jobs.evaluation.counting import Tally, hashes
from longhist.model.inputs.history import TOKENS_PER_EVENT, Ints, Timelines

PRIOR_IMPRESSIONS = 4


def ad_keys(events: pa.Table) -> Ints:
    """An ad is an item on one surface: its click rate differs from one surface to the next."""
    return hashes(events["item_id"]) + 31 * hashes(events["surface"])


class ItemCounters:
    """Counts for some `impressions` at their `cutoffs`, and for the `earlier_ads` of their users at `start`."""

    def __init__(
        self,
        everyone: Iterable[Timelines],
        surfaces: Mapping[str, str],
        impressions: pa.Table,
        cutoffs: Ints,
        earlier_ads: Ints,
        start: int,
    ) -> None:
        self._ads, self._start = np.unique(earlier_ads), start
        asked = np.r_[ad_keys(impressions), self._ads], np.r_[cutoffs, np.full(len(self._ads), start)]
        shown, clicks, organic = Tally(*asked), Tally(*asked), Tally(hashes(impressions["item_id"]), cutoffs)
        all_shown, all_clicks = 2, 1
        for timelines in everyone:
            tokens, keys = timelines.tokens(surfaces), ad_keys(timelines.events)
            is_ad, is_organic = tokens == TOKENS_PER_EVENT["ads"], tokens == TOKENS_PER_EVENT["organic"]
            shown.add(keys[is_ad], timelines.times[is_ad])
            clicks.add(keys[is_ad], timelines.click_times[is_ad])
            organic.add(hashes(timelines.events["item_id"])[is_organic], timelines.times[is_organic])
            all_shown += int((timelines.times[is_ad] < start).sum())
            all_clicks += int((timelines.click_times < start).sum())
        self._prior = all_clicks / all_shown
        shown_now, self._shown_at_start = np.split(shown.totals(), [len(cutoffs)])
        clicks_now, self._clicks_at_start = np.split(clicks.totals(), [len(cutoffs)])
        self.click_rates = self._rate(shown_now, clicks_now)
        self.features = pd.DataFrame(
            {"item: impressions": shown_now, "item: click rate": self.click_rates, "item: organic": organic.totals()},
            dtype=np.float32,
        )

    def rates_at_start(self, timelines: Timelines, rows: Ints) -> NDArray[np.float64]:
        """The click rate of the ads at `rows`, which are among `earlier_ads`, each without its own impression."""
        ad = np.searchsorted(self._ads, ad_keys(timelines.events)[rows])
        shown = self._shown_at_start[ad] - (timelines.times[rows] < self._start)
        return self._rate(shown, self._clicks_at_start[ad] - (timelines.click_times[rows] < self._start))

    def _rate(self, shown: Ints, clicks: Ints) -> NDArray[np.float64]:
        return np.asarray((clicks + PRIOR_IMPRESSIONS * self._prior) / (shown + PRIOR_IMPRESSIONS))

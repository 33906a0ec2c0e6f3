"""The CatBoost ranker, with or without a model's prediction among its features."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostError, Pool

from longhist.jobs.errors import JobError
from longhist.jobs.evaluation.sample import Floats, Sample

PREDICTION = "longhist prediction"
FOLDS = 3
DEFAULTS = {"iterations": 600, "learning_rate": 0.06, "depth": 4, "od_wait": 40, "boost_from_average": True}


class Ranker:
    """The mean of three fits on the sample's earlier half.

    Each stops when the third of the users that it left out stops improving. An overfitted baseline would flatter
    the model, and one fit alone would add noise of its own to the lift.
    """

    def __init__(self, sample: Sample, options: Mapping[str, object], prediction: Floats | None = None) -> None:
        self._sample = sample
        self._prediction = None if prediction is None else prediction[sample.tested]
        fitted = sample.impressions[~sample.tested]
        features = _beside(sample.features[~sample.tested], None if prediction is None else prediction[~sample.tested])
        fold = pd.factorize(fitted["user"])[0] % FOLDS
        self._names = list(features.columns)
        try:
            pool, self._fits = _pool(features, fitted["clicked"].to_numpy(np.int8)), []
            for number in range(FOLDS):
                fit = CatBoostClassifier(random_seed=number, verbose=False, allow_writing_files=False)
                fit.set_params(**DEFAULTS | dict(options))
                fit.fit(pool.slice(np.flatnonzero(fold != number)), eval_set=pool.slice(np.flatnonzero(fold == number)))
                self._fits.append(fit)
        except CatBoostError as error:
            raise JobError(f"CatBoost cannot be fitted. Check [evaluate] in the config. It says: {error}") from None

    def probabilities(self, prediction: Floats | None = None) -> Floats:
        """Each fit's, on the later half; with `prediction` in place of the one that it was given, if any."""
        features = self._sample.features[self._sample.tested]
        pool = _pool(_beside(features, self._prediction if prediction is None else prediction))
        return np.stack([fit.predict_proba(pool)[:, 1] for fit in self._fits])

    def importances(self) -> dict[str, float]:
        """Each feature's percentage of the movement in the ranker's output, highest first."""
        shares = np.nan_to_num(np.mean([fit.get_feature_importance() for fit in self._fits], axis=0))
        return {self._names[index]: float(shares[index]) for index in np.argsort(-shares, kind="stable")}


def _beside(features: pd.DataFrame, prediction: Floats | None) -> pd.DataFrame:
    return features if prediction is None else features.assign(**{PREDICTION: prediction})


def _pool(features: pd.DataFrame, labels: np.ndarray | None = None) -> Pool:
    return Pool(features, labels, cat_features=list(features.select_dtypes("category").columns))

"""The CatBoost ranker, with or without a model's prediction among its features."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostError, Pool

from longhist.jobs.cpus import cpu_count
from longhist.jobs.errors import JobError
from longhist.jobs.evaluation.sample import Floats, Sample

PREDICTION = "longhist prediction"
FOLDS = 3
DEFAULTS = {"iterations": 600, "learning_rate": 0.06, "depth": 4, "od_wait": 40, "boost_from_average": True}


class Ranker:
    """The mean of three fits on the sample's earlier half, with all its features or only `columns`.

    Each leaves out a third of the users, whose loss decides the number of trees. An overfitted baseline would flatter
    the model, and one fit alone would add noise of its own to the lift.
    """

    def __init__(
        self,
        sample: Sample,
        options: Mapping[str, object],
        prediction: Floats | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        self._sample, self._columns = sample, list(sample.features if columns is None else columns)
        fitted = sample.impressions[~sample.tested]
        fold = pd.factorize(fitted["user"])[0] % FOLDS
        try:
            pool = self._pool(~sample.tested, None if prediction is None else prediction[~sample.tested])
            self._names, self._fits = pool.get_feature_names(), []
            for number in range(FOLDS):
                fit = CatBoostClassifier(random_seed=number, verbose=False, allow_writing_files=False)
                fit.set_params(**DEFAULTS | {"thread_count": cpu_count()} | dict(options) | {"use_best_model": False})
                fit.fit(pool.slice(np.flatnonzero(fold != number)), eval_set=pool.slice(np.flatnonzero(fold == number)))
                self._fits.append(fit)
        except CatBoostError as error:
            raise JobError(f"CatBoost cannot be fitted. Check [evaluate] in the config. It says: {error}") from None
        _keep_best_trees(self._fits)
        self.probabilities = self.given(None if prediction is None else prediction[sample.tested])
        """Each fit's, on the later half."""

    def given(self, prediction: Floats | None) -> Floats:
        """`probabilities` with another prediction for the later half, and no new fit."""
        pool = self._pool(self._sample.tested, prediction)
        return np.stack([fit.predict_proba(pool)[:, 1] for fit in self._fits])

    def importances(self) -> dict[str, float]:
        """Each feature's percentage of the movement in the ranker's output, highest first."""
        shares = np.nan_to_num(np.mean([fit.get_feature_importance() for fit in self._fits], axis=0))
        return {self._names[index]: float(shares[index]) for index in np.argsort(-shares, kind="stable")}

    def _pool(self, rows: np.ndarray, prediction: Floats | None) -> Pool:
        features = self._sample.features.loc[rows, self._columns]
        if prediction is not None:
            features = features.assign(**{PREDICTION: prediction})
        labels = self._sample.impressions["clicked"].to_numpy(np.int8)[rows]
        return Pool(features, labels, cat_features=list(features.select_dtypes("category").columns))


def _keep_best_trees(fits: Sequence[CatBoostClassifier]) -> None:
    """As many as suit all the left-out users together: on a small log, one third of them can be lucky for long."""
    curves = [pd.Series(fit.get_evals_result()["validation"][fit.get_all_params()["loss_function"]]) for fit in fits]
    best = int(pd.concat(curves, axis=1).ffill().sum(axis=1).argmin()) + 1
    for fit in fits:
        fit.shrink(min(best, fit.tree_count_))


class Rankers:
    """The rankers of one sample. Each is fitted once, however many figures need it."""

    def __init__(self, sample: Sample, options: Mapping[str, object]) -> None:
        self.sample, self._options = sample, options
        self._fitted: dict[tuple[object, ...], Ranker] = {}

    def fit(self, prediction: Floats | None = None, columns: Sequence[str] | None = None) -> Ranker:
        key = (None if prediction is None else prediction.tobytes(), None if columns is None else tuple(columns))
        if key not in self._fitted:
            self._fitted[key] = Ranker(self.sample, self._options, prediction, columns)
        return self._fitted[key]

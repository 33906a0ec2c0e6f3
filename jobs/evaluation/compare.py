"""Whether a model version is worse than the live one, on days that neither was trained on."""

from dataclasses import dataclass

from longhist.jobs.config import Config
from longhist.jobs.evaluation.held_out import held_out
from longhist.jobs.evaluation.metrics import Lift, lift
from longhist.jobs.evaluation.ranker import Ranker
from longhist.jobs.evaluation.sample import Floats, TooFewImpressionsError
from longhist.jobs.evaluation.verdicts import Verdict, store
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.prediction import Predictor


def judge(config: Config, warehouse: Warehouse, candidate: str, live: str | None) -> Verdict:
    if live is None or not warehouse.models.manifest(live).trained:
        return Verdict(candidate, live, True, "No trained version is live.")
    try:
        comparison = compare(config, warehouse, candidate, live)
    except TooFewImpressionsError as error:
        return Verdict(candidate, live, False, str(error))
    findings = f"{comparison}{' It evaluates worse.' * comparison.worse}"
    return store(warehouse, Verdict(candidate, live, not comparison.worse, findings))


@dataclass(frozen=True)
class Comparison:
    """`difference` is the candidate's lift minus the live version's."""

    candidate: str
    live: str
    difference: Lift

    @property
    def worse(self) -> bool:
        return self.difference.high < 0

    def __str__(self) -> str:
        return (
            f"The lift of {self.candidate} minus that of {self.live} is {self.difference} points, on "
            f"{self.difference.impressions:,} impressions that neither was trained on."
        )


def compare(config: Config, warehouse: Warehouse, candidate: str, live: str) -> Comparison:
    """Each version's prediction gets a ranker of its own, fitted on the same impressions."""
    new, old = manifests = [warehouse.models.manifest(version) for version in (candidate, live)]
    if new.target_surface != old.target_surface:
        raise TooFewImpressionsError(
            f"{candidate} predicts {new.target_surface} and {live} predicts {old.target_surface}, "
            "so there are no impressions to compare them on."
        )
    sample = held_out(config, warehouse, manifests)

    def probabilities(version: str) -> Floats:
        predictor = Predictor.load(warehouse.models.folder(version), device=config.encode.device)
        return Ranker(sample, config.evaluate.catboost, sample.predictions(predictor.predict, version)).probabilities()

    return Comparison(candidate, live, lift(sample.test, probabilities(live), probabilities(candidate)))

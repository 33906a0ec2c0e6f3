"""The quality gate's measurement: a model version against the live one, on days that neither was trained on."""

import logging

from longhist.jobs.config import Config
from longhist.jobs.evaluation.held_out import HeldOut
from longhist.jobs.evaluation.metrics import lift
from longhist.jobs.evaluation.ranker import Rankers
from longhist.jobs.evaluation.recall import TOP
from longhist.jobs.evaluation.retrieval import HeldOutEngagements
from longhist.jobs.evaluation.sample import Floats, TooFewImpressionsError
from longhist.jobs.evaluation.verdicts import Verdict, store
from longhist.jobs.warehouse import Warehouse
from longhist.model.manifest import Manifest

log = logging.getLogger(__name__)

Finding = tuple[bool, str]
"""Whether the candidate passes, and why."""


def judge(
    config: Config, warehouse: Warehouse, candidate: str, live: str | None, held_out: HeldOut | None = None
) -> Verdict:
    """Measure, and store the verdict. `held_out` is the candidate's, where the caller has drawn it already."""
    new, old = warehouse.models.manifest(candidate), warehouse.models.manifest(live) if live else None
    if old and (not old.trained or (new.predicts_clicks and not old.predicts_clicks)):
        old = None  # no ranker relies on its predictions
    try:
        passes, findings = _measure(config, warehouse, new, old, held_out)
    except TooFewImpressionsError as error:
        # With nothing in service to protect, a lack of data is no reason to serve nothing.
        passes, findings = old is None, f"{candidate} could not be measured. {error}"
        log.warning("%s", findings)
    return store(warehouse, Verdict(candidate, live, passes, findings))


def against_baseline(rankers: Rankers, candidate: Floats) -> Finding:
    found = lift(rankers.sample.test, rankers.fit().probabilities, rankers.fit(candidate).probabilities)
    return found.high >= 0, f"Its lift is {found}, on {found.impressions:,} held-out impressions. {found.verdict}"


def against_live(rankers: Rankers, candidate: Floats, live: Floats) -> Finding:
    """Two questions: how a ranker fitted on each version does, and how today's ranker does on the day of the switch."""
    test, todays = rankers.sample.test, rankers.fit(live)
    refitted = lift(test, todays.probabilities, rankers.fit(candidate).probabilities)
    swapped = lift(test, todays.probabilities, todays.given(candidate[rankers.sample.tested]))
    measured = (
        f"Against the live version, on {refitted.impressions:,} impressions that neither was trained on, the lift "
        f"changes by {refitted} once the ranker is fitted again, and by {swapped} until then."
    )
    if refitted.high < 0:
        return False, f"{measured} It evaluates worse."
    if swapped.high < 0:
        return False, (
            f"{measured} Its calibration has shifted: it would hurt a ranker fitted on the live version. "
            "Serve it with --beside, and fit the ranker on its predictions before you switch."
        )
    return True, f"{measured} It is {'better' if refitted.low > 0 else 'no worse beyond the noise'}."


def _measure(
    config: Config, warehouse: Warehouse, new: Manifest, old: Manifest | None, held_out: HeldOut | None
) -> Finding:
    if not new.predicts_clicks:
        return _by_recall(config, warehouse, new, old)
    if old is None:
        held_out = held_out or HeldOut(config, warehouse, [new])
        return against_baseline(held_out.rankers, held_out.prediction(new.model_version))
    if new.target_surface != old.target_surface:
        return False, (
            f"{new.model_version} predicts {new.target_surface} and {old.model_version} predicts "
            f"{old.target_surface}, so there are no impressions to compare them on."
        )
    if held_out is None or not held_out.is_unseen_by(old):
        held_out = HeldOut(config, warehouse, [new, old])
    return against_live(held_out.rankers, *(held_out.prediction(each.model_version) for each in (new, old)))


def _by_recall(config: Config, warehouse: Warehouse, new: Manifest, old: Manifest | None) -> Finding:
    if old is None:
        return True, HeldOutEngagements(config, warehouse, [new]).report(new.model_version).summary
    if old.predicts_clicks:
        return (
            False,
            f"{new.model_version} predicts no clicks, so rankers that follow the live version could not score.",
        )
    gain = HeldOutEngagements(config, warehouse, [new, old]).gain(new.model_version, old.model_version)
    verdict = "It evaluates worse." if gain.high < 0 else "It is no worse beyond the noise."
    return gain.high >= 0, f"Against the live version, its recall at {TOP[0]} changes by {gain} points. {verdict}"

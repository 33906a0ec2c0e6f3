"""`evaluate`: a model version's report, as JSON and as a page."""

import json
import logging
import tempfile
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import get_args

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.evaluation.compare import judge
from longhist.jobs.evaluation.held_out import HeldOut
from longhist.jobs.evaluation.measure import Predictions, measure
from longhist.jobs.evaluation.page import render
from longhist.jobs.evaluation.report import Report
from longhist.jobs.evaluation.retrieval import HeldOutEngagements, RecallReport
from longhist.jobs.evaluation.sample import Floats
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.prediction import Predictor
from longhist.model.manifest import Architecture, Manifest

log = logging.getLogger(__name__)

MODEL_AGES = (timedelta(days=30), timedelta(days=90), timedelta(days=180))


def evaluate(
    config: Config,
    warehouse: Warehouse,
    version: str,
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    ablations: bool = False,
    out: str | None = None,
    device: str | None = None,
) -> Report | RecallReport:
    manifest, live = warehouse.models.manifest(version), warehouse.rollout.state().live
    report: Report | RecallReport
    if manifest.predicts_clicks:
        held_out = HeldOut(config, warehouse, [manifest], start, end, device)
        predictions = _predictions(config, warehouse, manifest, held_out, ablations)
        report = measure(held_out.rankers, manifest, config.evaluate, predictions)
    elif ablations:
        raise UsageError(f"{version} was trained by retrieval alone, so it has no ablations.")
    else:
        held_out, report = None, HeldOutEngagements(config, warehouse, [manifest], start, end, device).report(version)
    # The gate's verdict is on all the held-out days, and never on a chosen few.
    is_candidate = version != live and manifest.variant.has_offline and not (start or end)
    gate = judge(config, warehouse, version, live, held_out) if is_candidate else None

    folder = out or f"{warehouse.uri}/reports/{version}"
    report = replace(report, gate=gate, report=f"{folder}/report.html")
    as_json = json.dumps(asdict(report), indent=2, default=datetime.isoformat)
    storage.write_bytes(f"{folder}/report.json", as_json.encode())
    storage.write_bytes(report.report, render(report).encode())
    return report


def _predictions(
    config: Config, warehouse: Warehouse, manifest: Manifest, held_out: HeldOut, ablations: bool
) -> Predictions:
    sample, settings = held_out.sample, config.evaluate
    log.info("Predicting %s held-out impressions", f"{len(sample.impressions):,}")
    served = held_out.prediction(manifest.model_version)
    by_tokens_read, by_vector_age = {}, {}
    if manifest.variant.has_offline:
        predict = held_out.predictor(manifest.model_version).predict
        for tokens in sorted({0, *(limit for limit in settings.history_tokens if limit < manifest.max_tokens)}):
            shortened, reads_all = partial(predict, history_tokens=tokens), tokens >= sample.history_tokens.max()
            by_tokens_read[tokens] = served if reads_all else sample.predictions(shortened, f"{tokens} tokens")
        for age in sorted(manifest.lag + extra for extra in settings.extra_vector_ages):
            by_vector_age[age] = sample.predictions(partial(predict, vector_age=age), f"aged {age}", tested_only=True)
    others = [name for name in get_args(Architecture) if ablations and name != manifest.variant.architecture]
    return Predictions(
        served=served,
        by_tokens_read=by_tokens_read,
        by_vector_age=by_vector_age,
        by_model_age={age: held_out.prediction(older) for age, older in _older_versions(warehouse, manifest).items()},
        by_architecture={name: _ablation(config, warehouse, manifest, name, held_out) for name in others},
    )


def _older_versions(warehouse: Warehouse, manifest: Manifest) -> dict[timedelta, str]:
    """Of the versions that differ in nothing but an earlier end of training, the nearest to each of `MODEL_AGES`."""

    def design(each: Manifest) -> tuple[object, ...]:
        return each.target_surface, each.lag, each.size, each.variant

    by_age = {
        manifest.trained_until - other.trained_until: other.model_version
        for other in warehouse.models.all()
        if manifest.trained_until and other.trained_until and other.trained_until < manifest.trained_until
        if design(other) == design(manifest)
    }
    nearest = {min(by_age, key=lambda age: abs(age - wanted)) for wanted in MODEL_AGES if by_age}
    return {age: by_age[age] for age in sorted(nearest)}


def _ablation(
    config: Config, warehouse: Warehouse, manifest: Manifest, architecture: Architecture, held_out: HeldOut
) -> Floats:
    from longhist.jobs.training.train import train_ablation  # only this needs the [train] extra

    log.info("Training the %s ablation", architecture)
    with tempfile.TemporaryDirectory() as folder:
        train_ablation(config, warehouse, manifest.model_version, architecture, Path(folder), held_out.device)
        return held_out.sample.predictions(Predictor.load(folder, device=held_out.device).predict, architecture)

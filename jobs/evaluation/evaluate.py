"""`evaluate`: a model version's report, as JSON and as a page."""

import json
import logging
import tempfile
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import get_args

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.evaluation.held_out import held_out
from longhist.jobs.evaluation.measure import measure
from longhist.jobs.evaluation.page import render
from longhist.jobs.evaluation.report import Report
from longhist.jobs.evaluation.sample import Floats, Sample
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.prediction import Predictor
from longhist.model.manifest import Architecture, Manifest

log = logging.getLogger(__name__)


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
) -> Report:
    manifest, device = warehouse.models.manifest(version), device or config.encode.device
    sample = held_out(config, warehouse, [manifest], start, end)
    log.info("Predicting %s held-out impressions", f"{len(sample.impressions):,}")
    predict = Predictor.load(warehouse.models.folder(version), device=device).predict
    prediction = sample.predictions(predict, version)
    ages = sorted(manifest.lag + extra for extra in config.evaluate.extra_vector_ages if manifest.variant.has_offline)
    aged = {age: sample.predictions(partial(predict, vector_age=age), f"aged {age}", tested_only=True) for age in ages}
    others = [name for name in get_args(Architecture) if ablations and name != manifest.variant.architecture]
    variants = {name: _ablation(config, warehouse, manifest, name, sample, device) for name in others}

    folder = out or f"{warehouse.uri}/reports/{version}"
    report = replace(
        measure(sample, manifest, config.evaluate, prediction, aged, variants), report=f"{folder}/report.html"
    )
    storage.write_bytes(
        f"{folder}/report.json", json.dumps(asdict(report), indent=2, default=datetime.isoformat).encode()
    )
    storage.write_bytes(report.report, render(report).encode())
    return report


def _ablation(
    config: Config, warehouse: Warehouse, manifest: Manifest, architecture: Architecture, sample: Sample, device: str
) -> Floats:
    from longhist.jobs.training.train import train_ablation  # only this needs the [train] extra

    log.info("Training the %s ablation", architecture)
    with tempfile.TemporaryDirectory() as folder:
        train_ablation(config, warehouse, manifest.model_version, architecture, Path(folder), device)
        return sample.predictions(Predictor.load(folder, device=device).predict, architecture)

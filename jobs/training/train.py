"""`train`: timelines to a new model version."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

import torch
import torch.distributed as dist

from longhist.jobs.config import Config
from longhist.jobs.drift.profile import Profile
from longhist.jobs.errors import UsageError
from longhist.jobs.training import corpus, settings
from longhist.jobs.training.checkpoints import CheckpointFolder
from longhist.jobs.training.extent import Period, measure
from longhist.jobs.training.progress import Display
from longhist.jobs.training.report import TrainReport, parameters, size_advice, summary
from longhist.jobs.training.starting_point import LIVE, PRETRAINED, StartingPoint, live_version_like, trained_version
from longhist.jobs.warehouse import Warehouse
from longhist.model import weights
from longhist.model.fast.fidelity import sound_precisions
from longhist.model.fast.precision import find_device
from longhist.model.inputs.history import to_micros
from longhist.model.manifest import Architecture, Manifest
from longhist.model.network import Model
from longhist.model.training.loop import ALL_TIME, Training
from longhist.model.training.recipe import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSpec:
    """All that decides what a training makes, apart from the data."""

    manifest: Manifest
    recipe: Recipe
    period: Period
    start: StartingPoint | None = None

    def digest(self, processes: int) -> str:
        fields = asdict(self)
        fields["manifest"] |= {"model_version": None, "created_at": None}
        return hashlib.sha256(json.dumps([fields, processes], default=str).encode()).hexdigest()[:16]


def make_untrained(config: Config, warehouse: Warehouse) -> TrainReport:
    torch.manual_seed(config.model.seed + len(warehouse.models.versions()))
    model = Model(settings.blueprint(config))
    with tempfile.TemporaryDirectory() as folder:
        weights.save(model, model.manifest, Path(folder))
        return TrainReport(warehouse.models.add(Path(folder)).model_version, parameters(model))


def train(
    config: Config,
    warehouse: Warehouse,
    *,
    until: datetime | None = None,
    all_days: bool = False,
    pretrained_by: str | None = None,
    continue_from: str | None = None,
    device: str | None = None,
) -> TrainReport | None:
    """Under torchrun, only the first process has a report."""
    if pretrained_by and continue_from:
        raise UsageError("Give --pretrained-by or --continue-from, not both.")
    if until and all_days:
        raise UsageError("Give --until or --all-days, not both.")
    spec = TrainingSpec(settings.blueprint(config), settings.recipe(config), Period(until=until, all_days=all_days))
    if continue_from == LIVE:
        continue_from = live_version_like(warehouse, spec.manifest)
    if version := pretrained_by or continue_from:
        start = StartingPoint(trained_version(warehouse, version, until), is_continued=not pretrained_by)
        spec, seen_until = (
            replace(spec, manifest=start.adopted(spec.manifest), start=start),
            start.source.trained_until,
        )
        if start.is_continued:
            recipe = replace(spec.recipe, finetune_epochs=config.model.finetune_epochs or 1)
            spec = replace(spec, recipe=recipe, period=replace(spec.period, since=seen_until))
        elif not all_days and spec.manifest.target_surface in start.source.surfaces:
            spec = replace(spec, period=Period(until=until or seen_until))
    with tempfile.TemporaryDirectory() as folder, _processes(device or config.encode.device) as where:
        if report := _train(config, warehouse, spec, where, Path(folder)):
            warehouse.models.add(Path(folder))
    return report


def train_ablation(
    config: Config,
    warehouse: Warehouse,
    version: str,
    architecture: Architecture,
    folder: Path,
    device: str | None = None,
) -> None:
    """Fine-tune another architecture from a version's pre-training, on its data and by its recipe, into `folder`."""
    source = warehouse.models.manifest(version)
    manifest = replace(source, variant=replace(source.variant, architecture=architecture))
    recipe = settings.recipe(config) if source.continued_from else settings.recorded_recipe(source)
    spec = TrainingSpec(manifest, recipe, Period(until=source.trained_until), StartingPoint(source, is_continued=False))
    _train(config, warehouse, spec, find_device(device or config.encode.device), folder)


def _train(
    config: Config, warehouse: Warehouse, spec: TrainingSpec, device: torch.device, folder: Path
) -> TrainReport | None:
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    checkpoints, start, since = CheckpointFolder(warehouse, spec.digest(processes)), spec.start, spec.period.since
    if rank == 0 and not checkpoints.can_resume():
        pinned = warehouse.timelines.pin()
        checkpoints.start(pinned.version, measure(pinned, spec.manifest, spec.period, config.model.max_training_tokens))
    if processes > 1:
        dist.barrier()
    timelines_version, extent = checkpoints.data()
    pinned = warehouse.timelines.pin(timelines_version)

    # Pre-training's labels count as seen too, so that no evaluation is run on them.
    seen_until = max(extent.until, (start and start.source.trained_until) or extent.until)
    manifest = replace(spec.manifest, trained_from=extent.first, trained_until=seen_until)
    manifest = manifest if start else replace(manifest, text_width=extent.text_width)
    manifest = manifest if extent.predicts_clicks else settings.for_retrieval(manifest)
    recipe = spec.recipe.fitted_to(extent.tokens // processes) if config.model.batch_tokens is None else spec.recipe
    if rank == 0 and not start and (advice := size_advice(manifest, extent.tokens)):
        log.warning("%s", advice)

    with checkpoints.open(is_first=rank == 0) as checkpoint, contextlib.ExitStack() as shown:
        curves = checkpoint.file.with_name("tensorboard") / manifest.model_version
        training = Training(
            manifest=manifest,
            recipe=recipe,
            corpus=corpus.users_in(pinned, extent.first_slot, extent.end_slot, rank, processes),
            validation_corpus=corpus.users_in(pinned, 0, extent.first_slot),
            tokens=extent.tokens,
            since=to_micros(since) if since else ALL_TIME,
            population=corpus.population_of(pinned, manifest),
            device=device,
            checkpoint=checkpoint,
        )
        if rank == 0:
            training = replace(training, on_step=shown.enter_context(Display(curves, recipe, extent.tokens)).show)
        trained = training.run(*(start.load(warehouse, manifest, device) if start else ()))
        if rank:
            return None
        precisions = sound_precisions(trained.model, *corpus.sample_for_checks(pinned, manifest))
        profile = Profile.of(config, pinned, seen_until)

    notes = {
        "recipe": asdict(recipe),
        "losses": trained.losses,
        "timelines_version": pinned.version,
        "pretrained_by": start.source.model_version if start and not start.is_continued else None,
        "all_days": spec.period.all_days,
    }
    manifest = replace(manifest, precisions=precisions, training=notes, validation=trained.validation)
    weights.save(trained.model, manifest, folder, **{PRETRAINED: trained.backbone})
    profile.write(folder)
    checkpoints.finish()
    return TrainReport(
        model_version=manifest.model_version,
        parameters=parameters(trained.model),
        trained_until=seen_until,
        impressions=extent.impressions,
        tokens=extent.tokens,
        losses=trained.losses,
        validation=trained.validation,
        tensorboard=checkpoints.curves,
        summary=summary(manifest),
    )


@contextlib.contextmanager
def _processes(device_name: str) -> Iterator[torch.device]:
    device = find_device(device_name)
    if not dist.is_torchelastic_launched():
        yield device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()

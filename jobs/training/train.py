"""`train`: timelines to a new model version."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.training import corpus
from longhist.jobs.training.settings import blueprint, chosen
from longhist.jobs.training.workspace import Workspace
from longhist.jobs.warehouse import Warehouse
from longhist.model import weights
from longhist.model.fast.fidelity import sound_precisions
from longhist.model.fast.precision import find_device
from longhist.model.manifest import Architecture, Manifest
from longhist.model.network import Model
from longhist.model.training.backbone import Backbone
from longhist.model.training.loop import Training
from longhist.model.training.recipe import RECIPES, Recipe

log = logging.getLogger(__name__)

PRETRAINED = "pretrained"


@dataclass(frozen=True)
class TrainReport:
    model_version: str
    parameters: int  # outside the embedding tables
    trained_until: datetime | None = None
    impressions: int = 0
    tokens: int = 0
    losses: dict[str, float] = field(default_factory=dict)
    tensorboard: str | None = None


def make_untrained(config: Config, warehouse: Warehouse) -> TrainReport:
    torch.manual_seed(config.model.seed + len(warehouse.models.versions()))
    model = Model(blueprint(config))
    with tempfile.TemporaryDirectory() as folder:
        weights.save(model, model.manifest, Path(folder))
        return TrainReport(warehouse.models.add(Path(folder)).model_version, _parameters(model))


def train(
    config: Config,
    warehouse: Warehouse,
    *,
    until: datetime | None = None,
    pretrained_by: str | None = None,
    device: str | None = None,
) -> TrainReport | None:
    """Under torchrun, only the first process has a report."""
    manifest = blueprint(config)
    if manifest.target_surface is None:
        raise JobError('No surface under [surfaces] is "ads", so there are no clicks to learn from.')
    if pretrained_by:
        source = _pretraining_source(warehouse, pretrained_by, manifest.target_surface, until)
        manifest, until = replace(manifest, surfaces=source.surfaces, size=source.size), until or source.trained_until
    recipe = replace(RECIPES[config.model.size], **chosen(config, Recipe))
    with tempfile.TemporaryDirectory() as folder, _processes(device or config.encode.device) as where:
        report = _train(config, warehouse, manifest, recipe, until, pretrained_by, where, Path(folder))
        if report:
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
    where = find_device(device or config.encode.device)
    _train(
        config, warehouse, manifest, Recipe(**source.training["recipe"]), source.trained_until, version, where, folder
    )


def _train(
    config: Config,
    warehouse: Warehouse,
    manifest: Manifest,
    recipe: Recipe,
    until: datetime | None,
    pretrained_by: str | None,
    device: torch.device,
    folder: Path,
) -> TrainReport | None:
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    asked = [
        asdict(manifest) | {"model_version": None, "created_at": None},
        asdict(recipe),
        until,
        pretrained_by,
        processes,
    ]
    workspace = Workspace(warehouse, hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest()[:16])
    if rank == 0 and not workspace.can_resume():
        pinned = warehouse.timelines.pin()
        workspace.pin(pinned.version, corpus.survey(pinned, manifest, until))
    if processes > 1:
        dist.barrier()
    timelines_version, extent = workspace.pinned()
    pinned = warehouse.timelines.pin(timelines_version)

    backbone = _load_backbone(warehouse, pretrained_by, device) if pretrained_by else None
    text_width = len(backbone.embeddings.text) if backbone else extent.text_width
    manifest = replace(manifest, trained_from=extent.first, trained_until=extent.until, text_width=text_width)
    recipe = recipe.fitted_to(extent.tokens // processes) if config.model.batch_tokens is None else recipe
    with workspace.training(manifest, recipe, extent, is_first=rank == 0) as (checkpoint, on_step):
        training = Training(
            manifest, recipe, corpus.share_of(pinned, rank, processes), extent.tokens, device, checkpoint, on_step
        )
        model, backbone, losses = training.run(backbone)
    if rank:
        return None

    notes = {
        "recipe": asdict(recipe),
        "losses": losses,
        "timelines_version": pinned.version,
        "pretrained_by": pretrained_by,
    }
    precisions = sound_precisions(model, *corpus.sample_for_checks(pinned, manifest))
    parts = nn.ModuleDict(dict(model.named_children()) | {PRETRAINED: backbone})
    weights.save(parts, replace(manifest, precisions=precisions, training=notes), folder)
    workspace.finish()
    return TrainReport(
        manifest.model_version,
        _parameters(model),
        extent.until,
        extent.impressions,
        extent.tokens,
        losses,
        workspace.logs,
    )


def _pretraining_source(warehouse: Warehouse, version: str, target: str, until: datetime | None) -> Manifest:
    source = warehouse.models.manifest(version)
    if source.trained_until is None:
        raise UsageError(f"{version} is untrained, so it has no pre-training to start from.")
    if source.surfaces.get(target) != "ads":
        raise UsageError(f"{version} was not pre-trained with {target} as an ads surface.")
    if until and until < source.trained_until:
        raise UsageError(
            f"{version} has seen labels up to {source.trained_until:%FT%TZ}, so --until cannot be earlier."
        )
    return source


def _load_backbone(warehouse: Warehouse, version: str, device: torch.device) -> Backbone:
    manifest = warehouse.models.manifest(version)
    with torch.device("meta"):
        backbone = Backbone(manifest)
    weights.load_part(backbone, PRETRAINED, warehouse.models.folder(version), manifest, device)
    return backbone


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


def _parameters(model: Model) -> int:
    return sum(weight.numel() for name, weight in model.named_parameters() if not name.startswith("embeddings."))

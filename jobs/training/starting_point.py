"""The version that a training starts from: only its pre-training, or all of it."""

import logging
from dataclasses import dataclass, replace
from datetime import datetime

import torch
from torch import nn

from longhist.jobs.errors import UsageError
from longhist.jobs.training.settings import for_retrieval
from longhist.jobs.warehouse import Warehouse
from longhist.model import weights
from longhist.model.manifest import Manifest
from longhist.model.network import Model
from longhist.model.training.backbone import Backbone

log = logging.getLogger(__name__)

PRETRAINED = "pretrained"
LIVE = "live"


@dataclass(frozen=True)
class StartingPoint:
    source: Manifest
    is_continued: bool

    def adopted(self, wanted: Manifest) -> Manifest:
        """The source's shape, and its surfaces with any new ones after them."""
        source, target = self.source, wanted.target_surface
        if changed := [name for name, kind in wanted.surfaces.items() if source.surfaces.get(name, kind) != kind]:
            raise UsageError(f"{source.model_version} was trained with {changed[0]} as {source.surfaces[changed[0]]}.")
        shape = replace(
            wanted, surfaces=source.surfaces | wanted.surfaces, size=source.size, text_width=source.text_width
        )
        if not self.is_continued:
            return shape
        if target != source.target_surface:
            raise UsageError(
                f"{source.model_version} is for {source.target_surface}. For {target}, use --pretrained-by."
            )
        kept = {name: getattr(source, name) for name in ("lag", "variant", "predicts_clicks")}
        return replace(shape, continued_from=source.model_version, **kept)

    def load(self, warehouse: Warehouse, manifest: Manifest, device: torch.device) -> tuple[Backbone, Model | None]:
        source, folder = self.source, warehouse.models.folder(self.source.model_version)
        with torch.device("meta"):
            backbone = Backbone(source)
        weights.load_part(backbone, PRETRAINED, folder, source, device)
        _copy_with_new_surfaces(backbone, backbone := Backbone(manifest), manifest)
        if not self.is_continued:
            return backbone, None
        _copy_with_new_surfaces(weights.load(folder, device), model := Model(manifest), manifest)
        return backbone, model.to(device)


def trained_version(warehouse: Warehouse, version: str, until: datetime | None) -> Manifest:
    source = warehouse.models.manifest(version)
    if source.trained_until is None:
        raise UsageError(f"{version} is untrained, so it has nothing to start from.")
    if until and until < source.trained_until:
        raise UsageError(
            f"{version} has seen labels up to {source.trained_until:%FT%TZ}, so --until cannot be earlier."
        )
    return source


def live_version_like(warehouse: Warehouse, wanted: Manifest) -> str | None:
    """The live version, if going on from it would give the model that the config asks for."""
    if (live := warehouse.rollout.state().live) is None:
        log.info("No version is live, so training starts afresh.")
        return None
    source = warehouse.models.manifest(live)
    wanted = wanted if source.predicts_clicks else for_retrieval(wanted)
    is_alike = all(
        getattr(source, name) == getattr(wanted, name) for name in ("size", "variant", "lag", "target_surface")
    )
    if source.trained and is_alike and source.surfaces.items() <= wanted.surfaces.items():
        return live
    log.info("The live version is untrained, or not the model that [model] describes, so training starts afresh.")
    return None


def _copy_with_new_surfaces(old: nn.Module, new: nn.Module, manifest: Manifest) -> None:
    """A new surface starts as the mean of the old ones of its kind, or of all if it is the first."""
    tensors, kinds = old.state_dict(), list(manifest.surfaces.values())
    for name in [name for name in tensors if name.endswith(".surfaces")]:
        rows = tensors[name]
        alike = [[row for row in range(len(rows)) if kinds[row] == kind] for kind in kinds[len(rows) :]]
        tensors[name] = torch.cat([rows, *(rows[some or slice(None)].mean(0, keepdim=True) for some in alike)])
    new.load_state_dict(tensors)

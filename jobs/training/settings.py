"""What the config asks of a new model version."""

from dataclasses import fields, replace
from typing import Any

from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.model.manifest import CELLS_PER_SET, MAX_VECTOR_WIDTH, SIZES, Manifest, Size, Variant
from longhist.model.training.recipe import RECIPES, Recipe

HEAD_WIDTH = 64


def blueprint(config: Config) -> Manifest:
    settings = config.model
    return Manifest(
        surfaces={name: kind for name, kind in config.surfaces.items() if kind == "ads" or settings.organic_events},
        target_surface=settings.target_surface or next(iter(config.ads_surfaces), None),
        lag=settings.lag,
        size=_size(config),
        variant=Variant(**_chosen(config, Variant)),
    )


def for_retrieval(manifest: Manifest) -> Manifest:
    """With no clicks to predict, there is no request to read and no head to read the counters."""
    if not manifest.size.factors:
        raise UsageError("With no unclicked impressions a model needs factors. Unset factors and as_published.")
    size, variant = replace(manifest.size, counter_cells=0), replace(manifest.variant, architecture="no_aware")
    return replace(manifest, size=size, variant=variant, predicts_clicks=False)


def recipe(config: Config) -> Recipe:
    return replace(RECIPES[config.model.size], **_chosen(config, Recipe))


def recorded_recipe(manifest: Manifest) -> Recipe:
    known = {field.name for field in fields(Recipe)}
    return Recipe(**{name: value for name, value in manifest.training["recipe"].items() if name in known})


def _size(config: Config) -> Size:
    settings, named = config.model, SIZES[config.model.size]
    size = replace(named, **_chosen(config, Size))
    if size.width != named.width:
        size = replace(size, heads=max(2, size.width // HEAD_WIDTH), state_width=min(size.state_width, size.width))
    if size.runtime_layers > size.offline_layers:
        raise UsageError(
            f"The runtime encoder starts from the offline one's layers, so model.runtime_layers "
            f"({size.runtime_layers}) cannot be more than model.offline_layers ({size.offline_layers})."
        )
    size = size.as_published() if settings.as_published else size
    most, least = settings.vector_width or MAX_VECTOR_WIDTH, replace(size, counter_cells=0).vector_width
    if least > most:
        raise UsageError(f"These settings need a vector of {least} numbers, but model.vector_width allows {most}.")
    spare = (settings.vector_width or named.vector_width) - least - size.beside_cells
    return size if settings.as_published else replace(size, counter_cells=max(0, spare - spare % CELLS_PER_SET))


def _chosen(config: Config, settings: type) -> dict[str, Any]:
    """The keys under [model] that are set, and are fields of this dataclass."""
    return config.model.model_dump(include={field.name for field in fields(settings)}, exclude_none=True)

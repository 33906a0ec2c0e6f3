"""What the config asks of a new model version."""

from dataclasses import fields, replace
from typing import Any

from longhist.jobs.config import Config
from longhist.model.manifest import SIZES, Manifest, Size, Variant


def blueprint(config: Config) -> Manifest:
    settings = config.model
    return Manifest(
        surfaces={name: kind for name, kind in config.surfaces.items() if kind == "ads" or settings.organic_events},
        target_surface=settings.target_surface or next(iter(config.ads_surfaces), None),
        lag=settings.lag,
        size=replace(SIZES[settings.size], **chosen(config, Size)),
        variant=Variant(**chosen(config, Variant)),
    )


def chosen(config: Config, settings: type) -> dict[str, Any]:
    """The keys under [model] that are set, and are fields of this dataclass."""
    return config.model.model_dump(include={field.name for field in fields(settings)}, exclude_none=True)

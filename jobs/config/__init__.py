"""`longhist.toml`. DAG files import this, so it stays light."""

import os
import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, PrivateAttr, SecretStr, ValidationError, model_validator

from longhist.jobs.config.airflow import AirflowConfig
from longhist.jobs.config.evaluate import EvaluateConfig
from longhist.jobs.config.model import ModelConfig
from longhist.jobs.config.section import Duration, Location, Section, nearest
from longhist.jobs.config.sources import Source
from longhist.jobs.errors import UsageError

__all__ = ["Config", "load_config"]


class RedisConfig(Section):
    url: SecretStr = Field(
        default_factory=lambda: SecretStr(os.environ.get("LONGHIST_REDIS_URL") or "redis://127.0.0.1:6379/0")
    )
    expiry: Annotated[Duration, Field(gt=timedelta(0))] = timedelta(days=28)
    active_within: Duration | None = None
    publish_shards: Annotated[int, Field(ge=1, le=1024)] = 1
    recent_events: bool = False


class SparkConfig(Section):
    master: str = "local[*]"
    options: dict[str, str | int | float | bool] = Field(default_factory=dict)


class EncodeConfig(Section):
    shards: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"


class StorageConfig(Section):
    buckets: Annotated[int, Field(ge=1, le=65_536)] | None = None
    retention: Duration | None = None
    vacuum_after: Duration = timedelta(days=6)


class StatusConfig(Section):
    full_refresh_overdue_after: Duration = timedelta(days=9)
    publish_overdue_after: Duration = timedelta(days=1)
    clicks_overdue_after: Duration = timedelta(hours=1)
    min_in_redis: Annotated[float, Field(ge=0, le=1)] = 0.99
    ignore_jumps: tuple[
        Annotated[str, Field(pattern=r"^(unseen_items|top_item|click_rate|volume|null_\w+)$")], ...
    ] = ()


class Config(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,39}$")] = "longhist"
    warehouse: Location = Field("warehouse", validate_default=True)
    surfaces: Annotated[dict[str, Literal["ads", "organic"]], Field(min_length=1)]
    sources: dict[str, Source] = Field(default_factory=dict)
    model: ModelConfig = Field(default_factory=ModelConfig)
    redis: RedisConfig = Field(default_factory=RedisConfig)
    spark: SparkConfig = Field(default_factory=SparkConfig)
    encode: EncodeConfig = Field(default_factory=EncodeConfig)
    storage: StorageConfig = Field(default_factory=StorageConfig)
    status: StatusConfig = Field(default_factory=StatusConfig)
    evaluate: EvaluateConfig = Field(default_factory=EvaluateConfig)
    airflow: AirflowConfig = Field(default_factory=AirflowConfig)
    _file: Path = PrivateAttr(Path("longhist.toml"))

    @property
    def file(self) -> Path:
        return self._file

    @property
    def ads_surfaces(self) -> list[str]:
        return [name for name, kind in self.surfaces.items() if kind == "ads"]

    @model_validator(mode="after")
    def _target_is_an_ads_surface(self) -> Self:
        target = self.model.target_surface
        if target is not None and target not in self.ads_surfaces:
            raise ValueError(
                f'model.target_surface: "{target}" is not an ads surface. {nearest(target, self.ads_surfaces)}'
            )
        return self


def load_config(file: str | Path | None = None) -> Config:
    """Read `file`, or else `$LONGHIST_CONFIG`, or else `./longhist.toml`."""
    path = Path(file or os.environ.get("LONGHIST_CONFIG") or "longhist.toml").absolute()
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        config = Config.model_validate(tables, context={"folder": path.parent.resolve()})
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist. Pass --config FILE, or start one with `longhist init`.") from None
    except ValidationError as error:
        faults = (
            ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")]))
            for fault in error.errors()
        )
        raise UsageError("\n".join(f"{path}: {fault}" for fault in faults)) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{path}: {error}") from None
    config._file = path
    return config

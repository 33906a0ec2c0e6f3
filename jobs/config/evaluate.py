"""The `[evaluate]` table: the ranker that a model is measured against."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from longhist.jobs.config.section import Duration, Location, Section

JoinColumn = Literal["user", "timestamp", "event_id", "request_id", "item_id", "position", "page"]


class EvaluateConfig(Section):
    features: Location | None = None
    join_on: Annotated[tuple[JoinColumn, ...], Field(min_length=1)] = ("user", "event_id")
    max_impressions: PositiveInt = 1_000_000
    max_counted_events: PositiveInt = 1_000_000_000
    history_tokens: tuple[PositiveInt, ...] = (100, 1000)
    extra_vector_ages: tuple[Duration, ...] = (timedelta(days=3), timedelta(days=7), timedelta(days=28))
    catboost: dict[str, bool | int | float | str] = Field(default_factory=dict)

"""The `[model]` table. `train` reads it; after that a version's manifest rules."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from longhist.jobs.config.section import Duration, Section


class ModelConfig(Section):
    size: Literal["paper", "medium", "small", "tiny"] = "paper"
    lag: Duration = timedelta(days=2)
    target_surface: str | None = None
    seed: NonNegativeInt = 0
    max_training_tokens: PositiveInt = 2_000_000_000

    # These follow from the size, unless they are set.
    width: Annotated[int, Field(ge=64, multiple_of=64)] | None = None
    offline_layers: NonNegativeInt | None = None
    runtime_layers: NonNegativeInt | None = None
    vector_width: Annotated[int, Field(ge=16, le=1024)] | None = None
    max_tokens: Annotated[int, Field(ge=16, le=8192)] | None = None
    id_rows: PositiveInt | None = None
    feature_rows: PositiveInt | None = None
    word_rows: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    batch_tokens: PositiveInt | None = None
    pretrain_epochs: NonNegativeInt | None = None
    finetune_epochs: PositiveInt | None = None

    # Where the model departs from the paper.
    as_published: bool = False
    interests: Annotated[int, Field(ge=0, le=12)] | None = None
    factors: Annotated[int, Field(ge=0, le=256)] | None = None
    shortcuts: bool | None = None

    # The paper's ablations.
    architecture: Literal["split", "ceiling", "runtime_only", "no_aware"] = "split"
    recent_tokens: Annotated[int, Field(ge=10, le=4096)] = 100
    organic_events: bool = True
    position_debiasing: bool = True
    finetune_all_surfaces: bool = False

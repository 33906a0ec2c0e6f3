"""The `[model]` table. `train` reads it; after that a version's manifest rules."""

from datetime import timedelta
from typing import Literal

from longhist.jobs.config.section import Duration, Section


class ModelConfig(Section):
    size: Literal["paper", "small", "tiny"] = "paper"
    lag: Duration = timedelta(days=2)
    target_surface: str | None = None

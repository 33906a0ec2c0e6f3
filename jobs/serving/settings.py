"""What `longhist serve` was told, and its fixed limits."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Self

TOKEN_VARIABLE = "LONGHIST_SERVE_TOKEN"
SETTINGS_VARIABLE = "LONGHIST_SERVE_SETTINGS"

MAX_BODY_BYTES = 8 << 20
MAX_CANDIDATES = 10_000
MAX_EVENTS = 2_000
MAX_IN_FLIGHT = 1_024
"""Requests in one worker, whatever they are waiting for."""
GPU_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class Settings:
    config_file: str
    device: str
    threads: int
    cache_mb: int
    max_wait: float
    """Seconds that a request may wait for its turn to be scored."""

    def to_environment(self) -> None:
        """Workers are new processes, which uvicorn starts with no arguments."""
        os.environ[SETTINGS_VARIABLE] = json.dumps(asdict(self))

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[SETTINGS_VARIABLE]))


def token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()

"""A model version is an immutable folder: safetensors weights, and the manifest that describes them."""

import json
import secrets
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
MAX_VECTOR_WIDTH = 1024
TOTALS = 8
"""The numbers that sum up a history's impressions and clicks."""
TRAITS = 4
"""The numbers that sum up how all users took a key."""
CELLS_PER_SET = 8

Architecture = Literal["split", "ceiling", "runtime_only", "no_aware"]
Precision = Literal["int8", "fp8", "bf16", "fp32"]


class ModelError(ValueError):
    """A model cannot be read, run or trained, for a reason that the user can mend."""


@dataclass(frozen=True, kw_only=True)
class Size:
    """The defaults are the paper's Table 1, and then where this model departs from it."""

    input_width: int = 64
    width: int = 1024
    heads: int = 16
    offline_layers: int = 10
    runtime_layers: int = 5
    tower_width: int = 128
    max_tokens: int = 8192
    id_rows: int = 2**19
    feature_rows: int = 2**17
    word_rows: int = 2**18

    state_width: int = 128
    """The channels of an encoder's last state that are in its output."""
    interests: int = 3
    factors: int = 32
    counter_cells: int = 656
    shortcuts: bool = True
    """The action scales the banner, each tower has a linear path, and a gate lets the cached vector in slowly."""
    runtime_alibi: bool = False
    """Narrow models get it: with no positions, they learn poorly which clicks are the latest."""

    @property
    def output_width(self) -> int:
        """Of an encoder."""
        return self.state_width + self.interests * self.input_width

    @property
    def beside_cells(self) -> int:
        """What a vector with counts also has: the totals and the slopes."""
        return TOTALS + 2 * TRAITS

    @property
    def vector_width(self) -> int:
        return self.output_width + self.factors + (self.counter_cells and self.beside_cells + self.counter_cells)

    def as_published(self) -> Self:
        return replace(
            self, state_width=self.width, interests=0, factors=0, counter_cells=0, shortcuts=False, runtime_alibi=False
        )


SIZES = {
    "paper": Size(),
    "medium": Size(
        width=256,
        heads=4,
        offline_layers=6,
        runtime_layers=3,
        tower_width=64,
        id_rows=2**18,
        feature_rows=2**15,
        word_rows=2**17,
        state_width=64,
        counter_cells=720,
        runtime_alibi=True,
    ),
    "small": Size(
        input_width=32,
        width=64,
        heads=2,
        offline_layers=3,
        runtime_layers=3,
        tower_width=32,
        id_rows=2**15,
        feature_rows=2**12,
        word_rows=2**15,
        state_width=32,
        counter_cells=848,
        runtime_alibi=True,
    ),
    "tiny": Size(
        input_width=16,
        width=32,
        heads=2,
        offline_layers=2,
        runtime_layers=1,
        tower_width=16,
        id_rows=2**13,
        feature_rows=2**10,
        word_rows=2**13,
        state_width=16,
        factors=8,
        counter_cells=40,
        runtime_alibi=True,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The paper's ablations. The defaults are the model that it deploys."""

    architecture: Architecture = "split"
    recent_tokens: int = 100
    position_debiasing: bool = True
    finetune_all_surfaces: bool = False

    @property
    def has_offline(self) -> bool:
        return self.architecture in ("split", "no_aware")

    @property
    def has_runtime(self) -> bool:
        return self.architecture != "no_aware"


@dataclass(frozen=True, kw_only=True)
class Validation:
    """How the epoch that was kept did on users whom training left out."""

    loss: float
    constant_loss: float
    """Of giving every impression the same chance or, in retrieval, every item its popularity."""
    epoch: int
    epochs: int
    impressions: int

    def __str__(self) -> str:
        saved = 1 - self.loss / self.constant_loss
        return (
            f"validation loss {self.loss:.4f} against a constant's {self.constant_loss:.4f} "
            f"({abs(saved):.1%} {'better' if saved > 0 else 'worse'}), after epoch {self.epoch} of {self.epochs}"
        )


def _new_name() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3] + secrets.token_hex(2)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    model_version: str = field(default_factory=_new_name)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    surfaces: dict[str, str]
    target_surface: str | None
    lag: timedelta
    size: Size
    variant: Variant = Variant()
    text_width: int = 0
    """Length of the logs' own text embeddings, or 0 where they had none."""
    predicts_clicks: bool = True
    """False for a version that was trained by retrieval alone."""
    continued_from: str | None = None
    validation: Validation | None = None
    trained_from: datetime | None = None
    trained_until: datetime | None = None
    precisions: tuple[Precision, ...] = ("int8", "fp8", "bf16", "fp32")
    """Those in which these weights give what the plain model gives."""
    training: dict[str, Any] = field(default_factory=dict)
    """The recipe and what came of it, for people to read."""
    checksums: dict[str, int] = field(default_factory=dict)
    """CRC-32 of each weights file."""
    format_version: int = FORMAT_VERSION
    """Of the weights files that it lists."""

    @property
    def trained(self) -> bool:
        return self.trained_until is not None

    @property
    def width(self) -> int:
        """The numbers in a cached vector."""
        return self.size.vector_width

    @property
    def max_tokens(self) -> int:
        return self.size.max_tokens

    @property
    def max_recent_events(self) -> int:
        """Twice what the runtime encoder reads, since a request does not see its own earlier impressions."""
        return self.max_tokens if self.variant.architecture == "ceiling" else 2 * self.variant.recent_tokens

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = Path(folder) / MANIFEST_FILE
        try:
            return cls.from_json(file.read_bytes(), str(file))
        except (FileNotFoundError, NotADirectoryError):
            raise ModelError(f"{folder} is not a model version: it has no {MANIFEST_FILE}.") from None

    @classmethod
    def from_json(cls, text: str | bytes, source: str = MANIFEST_FILE) -> Self:
        try:
            fields = json.loads(text)
            if (found := fields["format_version"]) <= FORMAT_VERSION:
                if found == 1:  # its outputs were as wide as the model, and ended in one interest
                    state_width = fields["size"]["width"] - fields["size"]["input_width"]
                    fields["size"] |= {"state_width": state_width, "interests": 1, "factors": 0, "counter_cells": 0}
                if fields.get("validation"):
                    fields["validation"] = Validation(**fields["validation"])
                times = {name: fields[name] for name in ("created_at", "trained_from", "trained_until")}
                fields |= {name: datetime.fromisoformat(time) for name, time in times.items() if time}
                fields["lag"] = timedelta(seconds=fields.pop("lag_seconds"))
                fields |= {"size": Size(**fields["size"]), "variant": Variant(**fields["variant"])}
                return cls(**fields | {"precisions": tuple(fields["precisions"])})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{source} is damaged ({type(error).__name__}: {error}). Restore it from a copy."
            ) from None
        raise ModelError(
            f"{source} has format version {found}, and this longhist reads up to {FORMAT_VERSION}. Upgrade longhist."
        )

    def to_json(self) -> str:
        fields = asdict(self)
        if self.format_version == 1:  # an export of it stays what it was
            for name in ("state_width", "interests", "factors", "counter_cells", "shortcuts"):
                del fields["size"][name]
            del fields["predicts_clicks"], fields["continued_from"], fields["validation"]
        fields["lag_seconds"] = fields.pop("lag").total_seconds()
        return json.dumps(fields, indent=2, default=datetime.isoformat) + "\n"

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(self.to_json(), encoding="utf-8")

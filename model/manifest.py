"""A model version is an immutable folder: safetensors weights, and the manifest that describes them."""

import json
import secrets
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"

Architecture = Literal["split", "ceiling", "runtime_only", "no_aware"]
Precision = Literal["int8", "fp8", "bf16", "fp32"]


class ModelError(ValueError):
    """A model cannot be read, run or trained, for a reason that the user can mend."""


@dataclass(frozen=True, kw_only=True)
class Size:
    """The defaults are the paper's Table 1."""

    input_width: int = 64
    width: int = 1024
    heads: int = 16
    offline_layers: int = 10
    runtime_layers: int = 5
    runtime_alibi: bool = False
    """Narrow models get it: with no positions, they learn poorly which clicks are the latest."""
    tower_width: int = 128
    max_tokens: int = 8192
    id_rows: int = 2**19
    feature_rows: int = 2**17
    word_rows: int = 2**18


SIZES = {
    "paper": Size(),
    "small": Size(
        input_width=32,
        width=64,
        heads=2,
        offline_layers=3,
        runtime_layers=3,
        runtime_alibi=True,
        tower_width=32,
        id_rows=2**15,
        feature_rows=2**12,
        word_rows=2**15,
    ),
    "tiny": Size(
        input_width=16,
        width=32,
        heads=2,
        offline_layers=2,
        runtime_layers=1,
        runtime_alibi=True,
        tower_width=16,
        id_rows=2**13,
        feature_rows=2**10,
        word_rows=2**13,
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
    trained_from: datetime | None = None
    trained_until: datetime | None = None
    precisions: tuple[Precision, ...] = ("int8", "fp8", "bf16", "fp32")
    """Those in which these weights give what the plain model gives."""
    training: dict[str, Any] = field(default_factory=dict)
    """The recipe and what came of it, for people to read."""
    checksums: dict[str, int] = field(default_factory=dict)
    """CRC-32 of each weights file."""

    @property
    def trained(self) -> bool:
        return self.trained_until is not None

    @property
    def width(self) -> int:
        return self.size.width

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
            if (found := fields.pop("format_version")) <= FORMAT_VERSION:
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
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        fields["lag_seconds"] = fields.pop("lag").total_seconds()
        return json.dumps(fields, indent=2, default=datetime.isoformat) + "\n"

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(self.to_json(), encoding="utf-8")

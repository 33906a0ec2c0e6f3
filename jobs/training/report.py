"""What `train` says when it is done."""

from dataclasses import dataclass, field
from datetime import datetime

from longhist.model.manifest import SIZES, Manifest, Validation
from longhist.model.network import Model

LEAST_TOKENS = {"paper": 100_000_000, "medium": 3_000_000, "small": 0}
"""Below these, a size has several weights for each token, and a smaller one costs less and does as well."""


@dataclass(frozen=True)
class TrainReport:
    model_version: str
    parameters: int  # outside the embedding tables
    trained_until: datetime | None = None
    impressions: int = 0
    tokens: int = 0
    losses: dict[str, float] = field(default_factory=dict)
    validation: Validation | None = None
    tensorboard: str | None = None
    summary: str = "The weights are random: this version is only for load tests."


def parameters(model: Model) -> int:
    return sum(weight.numel() for name, weight in model.named_parameters() if not name.startswith("embeddings."))


def size_advice(manifest: Manifest, tokens: int) -> str | None:
    """For a log that is far too small for the model's width."""
    suited = next(name for name, least in LEAST_TOKENS.items() if tokens >= least)
    if suited == "paper" or manifest.size.width <= 2 * SIZES[suited].width:
        return None
    return (
        f"{tokens:,} tokens are far too few for a model {manifest.size.width} wide: it will train slowly and learn "
        f'little. Set size = "{suited}" under [model].'
    )


def summary(manifest: Manifest) -> str:
    version, validation = manifest.model_version, manifest.validation
    aim = "" if manifest.predicts_clicks else " by retrieval alone, as no impression is unclicked"
    if validation is None:
        return f"Trained {version}{aim}, but there were too few impressions to validate on."
    if validation.loss >= 0.995 * validation.constant_loss:
        return f"Training went badly: {version} has learned next to nothing, with {validation}. It needs more data."
    if validation.epoch == 0:
        return f"The new days did not improve the weights, so {version} has only newer counts: {validation}."
    return f"Training went well{aim}: {version} has {validation}."

"""How each size is trained."""

from dataclasses import dataclass, replace
from typing import Self

MIN_STEPS_PER_EPOCH = 400
MIN_BATCH_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the paper's section 4.2. The rest is for logs so small that three epochs would memorise them."""

    learning_rate: float = 2e-4
    finetune_pace: float = 1
    """The share of the learning rate that fine-tuning has."""
    batch_tokens: int = 50_000
    pretrain_epochs: int = 1
    finetune_epochs: int = 3
    seed: int = 0
    vector_dropout: float = 0.02
    """The share of impressions that get the stand-in vector, though their user has a history."""
    anneal: bool = False
    """Warm up, and fall to nothing, in place of the halvings."""
    table_rate: float | None = None
    """With it, the embedding tables are trained as `tables.py` says, at this constant rate in fine-tuning."""

    def fitted_to(self, tokens: int) -> Self:
        """A small log in large batches would be over in a few steps."""
        return replace(self, batch_tokens=min(self.batch_tokens, max(MIN_BATCH_TOKENS, tokens // MIN_STEPS_PER_EPOCH)))

    def rate_at(self, progress: float) -> float:
        """By default halved three times, a fifth of the stage apart."""
        if self.anneal:
            return self.learning_rate * max(0.01, min(30 * progress, 1, 1.3 * (1 - progress)))
        return float(self.learning_rate / 2 ** sum(progress >= point for point in (0.4, 0.6, 0.8)))


_SMALL = Recipe(
    learning_rate=1.5e-3, finetune_pace=0.5, batch_tokens=8192, vector_dropout=0.25, anneal=True, table_rate=1.5e-3
)
RECIPES = {"paper": Recipe(), "small": _SMALL, "tiny": replace(_SMALL, learning_rate=5e-3, table_rate=3e-3)}

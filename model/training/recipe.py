"""How each size is trained."""

from dataclasses import dataclass, replace
from typing import Self

MIN_STEPS_PER_EPOCH = 400
MIN_BATCH_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the paper's section 4.2."""

    learning_rate: float = 2e-4
    table_learning_rate: float = 1.0
    """As a multiple of the rest's: a row of an embedding table is in few batches."""
    batch_tokens: int = 50_000
    pretrain_epochs: int = 1
    finetune_epochs: int = 3
    id_dropout: float = 0.0
    weight_decay: float = 0.0
    table_decay: float = 0.0
    table_eps: float = 1e-8
    anneal: bool = False
    seed: int = 0

    def fitted_to(self, tokens: int) -> Self:
        """A small log in large batches would be over in a few steps."""
        return replace(self, batch_tokens=min(self.batch_tokens, max(MIN_BATCH_TOKENS, tokens // MIN_STEPS_PER_EPOCH)))

    def rate_at(self, progress: float) -> float:
        """Halved three times, a fifth of the stage apart."""
        if self.anneal:
            return self.learning_rate * max(0.01, min(1, 30 * progress, 1.3 * (1 - progress)))
        return float(self.learning_rate / 2 ** sum(progress >= point for point in (0.4, 0.6, 0.8)))


RECIPES = {
    "paper": Recipe(),
    "small": Recipe(learning_rate=2e-3, batch_tokens=8192),
    "tiny": Recipe(learning_rate=4e-3, batch_tokens=4096),
}

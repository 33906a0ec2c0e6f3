"""How each size is trained."""

from dataclasses import dataclass, replace
from typing import Self

MIN_STEPS_PER_EPOCH = 400
MIN_BATCH_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the paper's section 4.2."""

    learning_rate: float = 2e-4
    batch_tokens: int = 50_000
    pretrain_epochs: int = 1
    finetune_epochs: int = 3
    """At most: fine-tuning stops once the validation loss has stopped falling."""
    seed: int = 0
    anneal: bool = False
    """Warm up, and fall to nothing, in place of the halvings."""
    vector_dropout: float = 0.02
    """The share of impressions that get the stand-in vector, though their user has a history."""
    new_items: float = 0.2
    """At most this share of the items have their population statistics hidden, and no more than the log's turnover.
    Training would otherwise never meet a lasting, popular item that has none, as it will be when it is new."""

    # Paces are multiples of the learning rate.
    readout_pace: float = 10
    """For the head and the interests' biases, which are few, and start from nothing."""
    finetune_pace: float = 1
    """For the rest of the network, in fine-tuning."""
    term_pace: float = 1
    """For the rows of words and features, in pre-training. Those of ids would learn their few labels by heart."""
    table_damping: float = 0
    """Adam moves a rare row as far as a common one, so rare rows fill with noise. With this in its epsilon, a row's
    steps shrink with its use."""
    freeze_tables: bool = False
    """In fine-tuning of several epochs. A row that has met a label predicts it too well when it comes round again."""

    def fitted_to(self, tokens: int) -> Self:
        """A small log in large batches would be over in a few steps."""
        return replace(self, batch_tokens=min(self.batch_tokens, max(MIN_BATCH_TOKENS, tokens // MIN_STEPS_PER_EPOCH)))

    def rate_at(self, progress: float) -> float:
        """By default halved three times, a fifth of the stage apart."""
        if self.anneal:
            return self.learning_rate * max(0.01, min(30 * progress, 1, 1.3 * (1 - progress)))
        return float(self.learning_rate / 2 ** sum(progress >= point for point in (0.4, 0.6, 0.8)))


_SMALL = Recipe(
    learning_rate=1.5e-3,
    batch_tokens=8192,
    finetune_epochs=4,
    anneal=True,
    vector_dropout=0.05,
    readout_pace=3,
    finetune_pace=0.2,
    term_pace=20,
    table_damping=3,
    freeze_tables=True,
)
RECIPES = {
    "paper": Recipe(),
    "medium": replace(_SMALL, learning_rate=7e-4, batch_tokens=16_384, finetune_epochs=3, readout_pace=5),
    "small": _SMALL,
    "tiny": replace(_SMALL, learning_rate=5e-3, finetune_epochs=3, readout_pace=1.5, finetune_pace=0.5, term_pace=12),
}

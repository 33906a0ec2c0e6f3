"""How a training is going: the time that it should take, a progress bar, and curves for TensorBoard."""

import contextlib
import logging
import time
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from longhist.model.training.checkpoint import Progress
from longhist.model.training.loop import FINETUNING
from longhist.model.training.recipe import Recipe

log = logging.getLogger(__name__)

TIMED_STEPS = (2, 12)
"""The estimate comes from the speed between these two steps. The first ones may compile kernels."""


class Display(contextlib.ExitStack):
    """Where there is no terminal, a line at every tenth stands in for the bar."""

    def __init__(self, folder: Path, recipe: Recipe, tokens: int) -> None:
        super().__init__()
        self._pretraining, self._finetuning = tokens * recipe.pretrain_epochs, tokens * recipe.finetune_epochs
        self._stage, self._tenth, self._steps, self._timed_from = "", 0, 0, (0.0, 0)
        self._curves = self.enter_context(SummaryWriter(str(folder)))
        self._bar = self.enter_context(tqdm(unit=" tokens", unit_scale=True, disable=None))

    def show(self, progress: Progress, losses: dict[str, float]) -> None:
        total = self._finetuning if progress.stage == FINETUNING else self._pretraining
        if progress.stage != self._stage:
            self._stage, self._tenth = progress.stage, 0
            self._bar.reset(total)
            self._bar.set_description(progress.stage)
        self._estimate(progress.tokens + self._pretraining * (progress.stage == FINETUNING))
        for name, loss in losses.items():
            self._curves.add_scalar(f"{progress.stage}/{name}", loss, progress.tokens)
        # Pre-training's retrieval losses are only in the curves: they rise while the frequency estimate settles.
        shown = ", ".join(f"{name} {loss:.4f}" for name, loss in progress.losses.items() if "retrieval/" not in name)
        self._bar.set_postfix_str(shown, refresh=False)
        self._bar.update(progress.tokens - self._bar.n)
        if self._bar.disable and (tenth := 10 * progress.tokens // total) > self._tenth:
            self._tenth = tenth
            log.info("%s: %d%%%s", progress.stage, min(100, 10 * tenth), shown and f", losses: {shown}")

    def _estimate(self, done: int) -> None:
        self._steps += 1
        if self._steps == TIMED_STEPS[0]:
            self._timed_from = time.monotonic(), done
        elif self._steps == TIMED_STEPS[1]:
            seconds, tokens = time.monotonic() - self._timed_from[0], done - self._timed_from[1]
            left = (self._pretraining + self._finetuning - done) * seconds / max(tokens, 1)
            log.info("At the speed of its first steps, training will take %s.", _roughly(left))


def _roughly(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"about {seconds / length:.0f} {unit}"
    return "about a minute or less"

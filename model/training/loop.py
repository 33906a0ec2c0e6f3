"""Pre-training and then fine-tuning, which keeps its best epoch."""

import copy
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from longhist.model.counters.population import Population
from longhist.model.manifest import Manifest, Validation
from longhist.model.network import Model
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import Batch, Corpus, batches
from longhist.model.training.checkpoint import Checkpoint, Progress
from longhist.model.training.counter_head import fit_counter_head
from longhist.model.training.finetuning import ClickFinetuning, Finetuning, finetuning_of
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe
from longhist.model.training.stepper import Losses, Stepper
from longhist.model.training.validation import Fit, validate
from longhist.model.workers import in_parallel, one_ahead, workers_for

log = logging.getLogger(__name__)

PRETRAINING, FINETUNING = "pre-training", "fine-tuning"
PATIENCE = 2
"""Fine-tuning stops after this many epochs in a row that did not beat the best."""
AVERAGED = 0.3
"""The moving average of the weights reaches back about this share of an epoch."""
ALL_TIME = int(np.iinfo(np.int64).min)

Ready = TypeVar("Ready")


@dataclass(frozen=True)
class Trained:
    model: Model
    backbone: Backbone
    """The pre-training that it started from."""
    losses: dict[str, float]
    validation: Validation | None


@dataclass(frozen=True, kw_only=True)
class Training:
    manifest: Manifest
    recipe: Recipe
    corpus: Corpus
    tokens: int
    """In one epoch, over all processes."""
    population: Population
    device: torch.device
    checkpoint: Checkpoint
    validation_corpus: Corpus = lambda _: ()
    """Other users than those of `corpus`, and the same in every process."""
    since: int = ALL_TIME
    """Earlier events are only history."""
    on_step: Callable[[Progress, dict[str, float]], object] = lambda *_: None

    def run(self, pretrained: Backbone | None = None, model: Model | None = None) -> Trained:
        """Pre-training is skipped if it is given. Fine-tuning goes on from `model`, if that is."""
        torch.manual_seed(self.recipe.seed)
        backbone, resumed = (pretrained or Backbone(self.manifest)).to(self.device), self.checkpoint.progress()
        if pretrained is None and not (resumed and resumed.stage == FINETUNING):
            objective = Pretraining(backbone, self.manifest).to(self.device)
            stepper = Stepper(objective, self.manifest, self.recipe, self.device)
            for _ in self._epochs(stepper, objective, resumed or Progress(PRETRAINING), self.recipe.pretrain_epochs):
                pass
            del objective, stepper

        torch.manual_seed(self.recipe.seed + 1)
        is_continued = model is not None
        if model is None:
            backbone.start(model := Model(self.manifest).to(self.device))
        progress = resumed if resumed and resumed.stage == FINETUNING else Progress(FINETUNING)
        validation = self._finetune(model, backbone.cpu(), progress, is_continued)
        return Trained(model.requires_grad_(False), backbone, progress.losses, validation)

    def _finetune(self, model: Model, backbone: Backbone, progress: Progress, is_continued: bool) -> Validation | None:
        """A batch is a few users, so the weights jitter. What is validated and kept is their moving average."""
        new_items = min(self.recipe.new_items, self.population.turnover)
        objective = finetuning_of(model, self.recipe.vector_dropout, new_items)
        average, best = copy.deepcopy(model), copy.deepcopy(model).cpu()
        model.population = average.population = self.population
        if not progress.tokens:
            self._fit_counter_head(objective, self.recipe.finetune_pace if is_continued else 1)
        # Each process has fitted a head on its own users. This gives them all the first one's.
        stepper = Stepper(objective, self.manifest, self.recipe, self.device)
        pairs = zip(average.parameters(), model.named_parameters(), strict=True)
        averages, weights = zip(
            *((mean.detach(), now.detach()) for mean, (name, now) in pairs if now.requires_grad or "head." in name),
            strict=True,
        )

        def update_average(tokens: int) -> None:
            torch._foreach_lerp_(averages, weights, min(1.0, tokens / min(progress.tokens, AVERAGED * self.tokens)))

        saved = nn.ModuleList([model, average, best, backbone])
        epochs = self._epochs(stepper, saved, progress, self.recipe.finetune_epochs, update_average)
        # A version that goes on must beat what it starts as, which counts as epoch 0.
        for _ in itertools.chain([None] * (is_continued and not progress.tokens), epochs):
            if fit := self._validate(finetuning_of(average), stepper):
                log.info(
                    "Epoch %d: validation loss %.4f, a constant's %.4f", progress.epoch, fit.loss, fit.constant_loss
                )
                self.on_step(progress, {"validation": fit.loss, "constant": fit.constant_loss})
                if not progress.best or fit.loss < progress.best["loss"]:
                    progress.best, progress.best_epoch = asdict(fit), progress.epoch
                    best.load_state_dict(average.state_dict())
                if progress.epoch - progress.best_epoch >= PATIENCE:
                    break
        model.zero_grad()
        model.load_state_dict((best if progress.best else average).state_dict())
        if not progress.best:
            return None
        fit = Fit(**progress.best)
        model.towers.calibration.copy_(torch.tensor([fit.scale, fit.offset]))
        return Validation(
            loss=fit.loss,
            constant_loss=fit.constant_loss,
            epoch=progress.best_epoch,
            epochs=progress.epoch,
            impressions=fit.examples,
        )

    def _fit_counter_head(self, objective: Finetuning, pace: float) -> None:
        if not (isinstance(objective, ClickFinetuning) and objective.model.head):
            return
        log.info("Fitting the counter head")
        seed, rate = [self.recipe.seed, 2], pace * self.recipe.readout_pace * self.recipe.learning_rate
        examples = self._epoch(objective.prepare, 8192, seed)
        fit_counter_head(objective.model.head.counters, examples, rate, np.random.default_rng(seed).spawn(1)[0])

    def _validate(self, objective: Finetuning, stepper: Stepper) -> Fit | None:
        rng = np.random.default_rng(0)
        with stepper.autocast():
            fits = [validate(objective, batches(self.validation_corpus, self.manifest, self.since, 8192, rng))]
        if dist.is_initialized():  # GPUs round differently, and all must stop together
            dist.broadcast_object_list(fits)
        return fits[0]

    def _epochs(
        self,
        stepper: Stepper,
        saved: nn.Module,
        progress: Progress,
        epochs: int,
        after_step: Callable[[int], object] = lambda _: None,
    ) -> Iterator[None]:
        """Runs what is left of a stage, and pauses after each epoch."""
        if progress.tokens:
            self.checkpoint.restore(saved, stepper.optimizer)
        rank = dist.get_rank() if dist.is_initialized() else 0
        unread = deque[Losses]()

        def record_losses(but: int = 0) -> None:
            while len(unread) > but:
                losses = unread.popleft().result()
                for name, loss in losses.items():
                    progress.losses[name] = 0.98 * progress.losses.get(name, loss) + 0.02 * loss
                self.on_step(progress, losses)

        while progress.epoch < epochs:
            seed = [self.recipe.seed, rank, progress.stage == FINETUNING, progress.epoch]
            epoch = self._epoch(stepper.prepare, self.recipe.batch_tokens, seed, progress.step)
            # A process whose share has run out goes on stepping, with no gradient of its own, until all have.
            for prepared in itertools.chain(epoch, itertools.repeat(None)):
                rate = self.recipe.rate_at(progress.tokens / (epochs * self.tokens))
                tokens, losses = stepper.step(prepared, rate)
                if not tokens:
                    break
                progress.step, progress.tokens = progress.step + 1, progress.tokens + tokens
                after_step(tokens)
                unread.append(losses)
                record_losses(but=1)  # so that a GPU has this step to run meanwhile
                if rank == 0:
                    self.checkpoint.save_if_due(saved, stepper.optimizer, progress, record_losses)
            record_losses()
            progress.epoch, progress.step = progress.epoch + 1, 0
            yield

    def _epoch(
        self, prepare: Callable[[Batch, np.random.Generator], Ready], tokens: int, seed: list[int], first_step: int = 0
    ) -> Iterator[Ready]:
        """Its batches from a step on. Each has its own generator, so it is the same whoever prepares it."""
        epoch = batches(self.corpus, self.manifest, self.since, tokens, np.random.default_rng(seed))
        steps, workers = itertools.islice(enumerate(epoch), first_step, None), workers_for(self.device)

        def prepare_step(step: tuple[int, Batch]) -> Ready:
            return prepare(step[1], np.random.default_rng([*seed, step[0]]))

        return in_parallel(prepare_step, one_ahead(steps) if workers else steps, workers)

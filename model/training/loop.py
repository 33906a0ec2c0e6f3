"""Pre-training and then fine-tuning, in one process or in several under torchrun."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from longhist.model.fast.precision import training_dtype, use_tuned_attention
from longhist.model.inputs.history import to_micros
from longhist.model.manifest import Manifest, ModelError
from longhist.model.network import Embeddings, Encoder, Model
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import Batch, Corpus, batches
from longhist.model.training.checkpoint import Checkpoint, Progress
from longhist.model.training.finetuning import Finetuning
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe
from longhist.model.training.tables import BOLDNESS, Tables

PRETRAINING, FINETUNING = "pre-training", "fine-tuning"
KEPT_VALUES = 2**22


@dataclass(frozen=True)
class Training:
    manifest: Manifest
    recipe: Recipe
    corpus: Corpus
    tokens: int
    """In one epoch, over all processes."""
    device: torch.device
    checkpoint: Checkpoint
    on_step: Callable[[Progress, dict[str, float]], object] = lambda *_: None

    def run(self, pretrained: Backbone | None = None) -> tuple[Model, Backbone, dict[str, float]]:
        """The model, the pre-training that it started from, and its last losses."""
        torch.manual_seed(self.recipe.seed)
        backbone, resumed = (pretrained or Backbone(self.manifest)).to(self.device), self.checkpoint.progress()
        if pretrained is None and not (resumed and resumed.stage == FINETUNING):
            objective = Pretraining(backbone, self.manifest).to(self.device)
            self._stage(objective, objective, resumed or Progress(PRETRAINING), self.recipe.pretrain_epochs)

        torch.manual_seed(self.recipe.seed + 1)
        model = Model(self.manifest).to(self.device)
        backbone.start(model)
        progress = resumed if resumed and resumed.stage == FINETUNING else Progress(FINETUNING)
        tables = Tables(model.embeddings, backbone.uses) if self.recipe.table_rate else None
        saved = nn.ModuleList(filter(None, [model, backbone.cpu(), tables]))
        self._stage(Finetuning(model, self.recipe.vector_dropout), saved, progress, self.recipe.finetune_epochs, tables)
        if tables:
            tables.finish()
        return model.requires_grad_(False), backbone, progress.losses

    def _stage(
        self, objective: nn.Module, saved: nn.Module, progress: Progress, epochs: int, tables: Tables | None = None
    ) -> None:
        stepper = Stepper(objective, self.manifest, self.recipe, self.device)
        if progress.tokens:
            self.checkpoint.restore(saved, stepper.optimizer)
        assert self.manifest.trained_until is not None
        until, rank = to_micros(self.manifest.trained_until), dist.get_rank() if dist.is_initialized() else 0
        while progress.epoch < epochs:
            if tables and not progress.step:
                tables.start_epoch()
            seed = [self.recipe.seed, rank, progress.stage == FINETUNING, progress.epoch]
            epoch = batches(self.corpus, self.manifest, until, self.recipe.batch_tokens, np.random.default_rng(seed))
            # A process whose share has run out goes on stepping, with no gradient of its own, until all have.
            for batch in itertools.chain(itertools.islice(epoch, progress.step, None), itertools.repeat(None)):
                rate = self.recipe.rate_at(progress.tokens / (epochs * self.tokens))
                tokens, losses = stepper.step(batch, rate, np.random.default_rng([*seed, progress.step]))
                if not tokens:
                    break
                progress.step, progress.tokens = progress.step + 1, progress.tokens + tokens
                if tables:
                    tables.after_step(progress.step)
                for name, loss in losses.items():
                    progress.losses[name] = 0.98 * progress.losses.get(name, loss) + 0.02 * loss
                self.on_step(progress, losses)
                if rank == 0:
                    self.checkpoint.save_if_due(saved, stepper.optimizer, progress)
            progress.epoch, progress.step = progress.epoch + 1, 0
        objective.zero_grad()


class Stepper:
    def __init__(self, objective: nn.Module, manifest: Manifest, recipe: Recipe, device: torch.device) -> None:
        self._objective, self._recipe, self._device = objective, recipe, device
        self._boldness, self._pace = (
            (BOLDNESS, 1.0) if isinstance(objective, Pretraining) else (1, recipe.finetune_pace)
        )
        self.dtype = training_dtype(manifest, device)
        tables: list[nn.Parameter] = []
        for module in objective.modules():
            if isinstance(module, Encoder):
                use_tuned_attention(module, self.dtype)
                for block in module.blocks if device.type == "cpu" else ():
                    vars(block)["forward"] = partial(_recomputed_if_large, block.forward)
            elif isinstance(module, Embeddings):
                tables += [module.ids, module.terms]
        others = [
            weight for weight in objective.parameters() if weight.numel() and all(weight is not t for t in tables)
        ]
        self._weights = tables + others
        self.optimizer = torch.optim.Adam([{"params": group} for group in (*tables, others)], fused=True)
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)

    def step(self, batch: Batch | None, rate: float, rng: np.random.Generator) -> tuple[int, dict[str, float]]:
        """The tokens that all processes learned from, which is 0 at the end of an epoch, and this one's losses."""
        self.optimizer.zero_grad(set_to_none=False)
        losses: dict[str, Tensor] = {}
        if batch is not None:
            with torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32):
                losses = self._objective(batch, rng)
        if batch and losses:
            # Losses are means, and a long history may overfill its batch: its events count as much as anyone's.
            weight = batch.tokens / self._recipe.batch_tokens
            (weight * torch.stack(list(losses.values())).sum()).backward()
        values = {name: loss.item() for name, loss in losses.items()}
        totals = [batch.tokens if batch else 0, bool(losses), sum(values.values())]
        tokens, learners, loss = self._share(totals) if dist.is_initialized() else totals
        if learners:
            norm = nn.utils.clip_grad_norm_(self._weights, 1.0 * learners)
            if not math.isfinite(loss + norm.item()):
                raise ModelError("The loss is no longer finite, so no version was saved. Lower model.learning_rate.")
            ids, terms, others = self.optimizer.param_groups
            ids["lr"] = terms["lr"] = others["lr"] = self._pace * rate
            if table_rate := self._recipe.table_rate:
                ids["lr"], terms["lr"] = table_rate, self._boldness * table_rate
            self.optimizer.step()
        return int(tokens), values

    def _share(self, totals: list[float]) -> list[float]:
        """Sum the gradients, which Adam does not need averaged. Buffers follow the first process."""
        shared = torch.tensor(totals, dtype=torch.float64, device=self._device)
        pending = [dist.all_reduce(tensor, async_op=True) for tensor in (shared, *(w.grad for w in self._weights))]
        pending += [dist.broadcast(buffer, 0, async_op=True) for buffer in self._objective.buffers()]
        for work in filter(None, pending):
            work.wait()
        return shared.tolist()


def _recomputed_if_large(forward: Callable[..., Tensor], x_KD: Tensor, *plan: object) -> Tensor:
    """At the paper's size, keeping every layer's activations takes over a megabyte a token."""
    if x_KD.numel() <= KEPT_VALUES:
        return forward(x_KD, *plan)
    x_QD: Tensor = recomputed(forward, x_KD, *plan, use_reentrant=False)
    return x_QD

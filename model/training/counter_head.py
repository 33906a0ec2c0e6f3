"""Fitting the counter head, by itself and before fine-tuning, which then learns only what it leaves over.

Fine-tuned together, the towers learn the training users by heart, and the head learns to lean on them. And a batch
of fine-tuning is a few users, whereas the head's inputs can be worked out once and shuffled.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from itertools import cycle, islice
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from longhist.model.counters.features import Features
from longhist.model.inputs.history import Ints
from longhist.model.inputs.keys import KINDS
from longhist.model.inputs.ragged import offsets_of, spans
from longhist.model.inputs.tokenizer import Floats
from longhist.model.network.head import CounterHead
from longhist.model.training.finetuning import ClickExamples
from longhist.model.transfer import upload

PASSES = 4
"""Each is over one block. A log of fewer blocks is gone over again, and a larger one is not read to its end."""
BLOCK_VALUES = 50_000_000
BATCH_IMPRESSIONS, MIN_STEPS_PER_PASS = 256, 50
WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Block:
    """The head's inputs for some impressions, each with its own rows of keys."""

    of_users: Floats
    of_banners: Floats
    bag_sizes: Ints
    clicked: Floats
    of_keys: Floats
    kind: Ints

    @classmethod
    def of(cls, examples: ClickExamples, features: Features) -> Self:
        clicked = np.empty(len(examples.clicked), np.float32)
        clicked[examples.in_order] = examples.clicked
        keys = features.of_keys[features.rows], features.kind[features.rows]
        return cls(features.of_users, features.of_banners, features.bag_sizes.reshape(-1, KINDS), clicked, *keys)

    @classmethod
    def joined(cls, parts: list["Block"]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def shuffled(self, rng: np.random.Generator) -> list[Ints]:
        steps = max(len(self.clicked) // BATCH_IMPRESSIONS, min(MIN_STEPS_PER_PASS, len(self.clicked)))
        return np.array_split(rng.permutation(len(self.clicked)), steps)

    def loss(self, head: CounterHead, rows: Ints, key_offsets: Ints) -> Tensor:
        view, keys = spans(key_offsets[rows], key_offsets[rows + 1])
        of_keys = self.of_keys[keys], view, self.kind[keys], np.arange(len(keys)), self.bag_sizes[rows].ravel()
        logits_B = head(Features(self.of_users[rows], self.of_banners[rows], *of_keys), np.arange(len(rows)))
        return F.binary_cross_entropy_with_logits(logits_B, upload(self.clicked[rows], logits_B.device))


def fit_counter_head(
    head: CounterHead, examples: Iterable[ClickExamples | None], rate: float, rng: np.random.Generator
) -> None:
    optimizer = torch.optim.AdamW(head.requires_grad_().parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    for number, block in enumerate(islice(cycle(_blocks(examples)), PASSES)):
        steps, key_offsets = block.shuffled(rng), offsets_of(block.bag_sizes.sum(1))
        for step, rows in enumerate(steps):
            progress = (number + (step + 0.5) / len(steps)) / PASSES
            optimizer.param_groups[0]["lr"] = rate * min(10 * progress, (1 - progress) / 0.9)
            block.loss(head, rows, key_offsets).backward()
            optimizer.step()
            optimizer.zero_grad()


def _blocks(examples: Iterable[ClickExamples | None]) -> Iterator[Block]:
    """The last is dropped if it is small and not the only one, since a pass over a few users would undo the others."""
    parts, values, is_first = list[Block](), 0, True
    for some in examples:
        if some and some.features:
            parts.append(Block.of(some, some.features))
            values += parts[-1].of_keys.size + parts[-1].of_users.size
        if values >= BLOCK_VALUES:
            yield Block.joined(parts)
            parts, values, is_first = [], 0, False
    if parts and (is_first or values >= BLOCK_VALUES / 4):
        yield Block.joined(parts)

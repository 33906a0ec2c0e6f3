"""Embedding tables for logs that are read more than once.

A rare row is fitted to the few labels that it has met. When they come round again it predicts them too well, and the
rest of the model learns to trust it. So each epoch of fine-tuning starts by shrinking rare rows towards zero. The
tables that are kept are their average over the last epoch, which is what the rest of the model was fitted against.
"""

import numpy as np
import torch
from torch import Tensor, nn

from longhist.model.inputs.history import Ints
from longhist.model.inputs.tokenizer import Fields
from longhist.model.network import Embeddings

RARE_USES = 1500
"""A row with this many uses keeps half of what it has learned."""
ORGANIC_WORTH = 10
"""An organic event counts as this many uses: it teaches a row, and has no label for it to learn by heart."""
BOLDNESS = 20
"""How much faster words and features move in pre-training. Ids do not: most are rare, and would drown the words."""


class Uses(nn.Module):
    """How many events have used each row."""

    ids: Tensor
    terms: Tensor

    def __init__(self, embeddings: Embeddings) -> None:
        super().__init__()
        self.register_buffer("ids", torch.zeros(len(embeddings.ids)))
        self.register_buffer("terms", torch.zeros(len(embeddings.terms)))

    def count(self, fields: Fields, tokens: Ints) -> None:
        """`tokens` has those in each of the first events. The rest are strangers', and do not count."""
        worth = np.pad(np.where(tokens == 1, ORGANIC_WORTH, 1), (0, len(fields.surface) - len(tokens)))
        bag_sizes = np.diff(fields.term_offsets, append=len(fields.term_rows))
        of_ids = fields.id_rows.clip(0), worth[:, None] * (fields.id_rows >= 0)
        of_terms = fields.term_rows, np.repeat(np.tile(worth, 2), bag_sizes)
        for counts, (rows, uses) in ((self.ids, of_ids), (self.terms, of_terms)):
            counts += torch.as_tensor(np.bincount(rows.ravel(), uses.ravel(), len(counts))).to(counts)


class Tables(nn.Module):
    """A module, so that a checkpoint holds the averages."""

    def __init__(self, embeddings: Embeddings, uses: Uses) -> None:
        super().__init__()
        self._tables = [embeddings.ids.detach(), embeddings.terms.detach()]
        self._uses = uses.buffers  # read late: after a kill, the checkpoint fills them in
        for number, table in enumerate(self._tables):
            self.register_buffer(f"average{number}", torch.zeros_like(table))

    def start_epoch(self) -> None:
        for table, counts in zip(self._tables, self._uses(), strict=True):
            table *= (1 / (1 + (RARE_USES / counts.to(table.device)) ** 3))[:, None]

    def after_step(self, step: int) -> None:
        """`step` counts from 1 in each epoch."""
        torch._foreach_lerp_(list(self.buffers()), self._tables, 1 / step)

    def finish(self) -> None:
        torch._foreach_copy_(self._tables, list(self.buffers()))

"""Embedding tables for logs that are read more than once.

A rare row is fitted to the few labels that it has met. When they come round again it predicts them too well, and the
rest of the model learns to trust it. So each epoch of fine-tuning starts by shrinking rare rows towards zero. The
tables that are kept are their average over the last epoch, which is what the rest of the model was fitted against.
"""

import numpy as np
import torch
from torch import Tensor, nn

from longhist.model.network import Embeddings
from longhist.model.tokenizer import Fields

RARE_USES = 1500
"""A row with this many uses keeps half of what it has learned."""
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

    def count(self, fields: Fields, events: int) -> None:
        """Of the first `events` only."""
        ids, bag = (
            fields.id_rows[:events],
            np.searchsorted(fields.term_offsets, np.arange(len(fields.term_rows)), "right") - 1,
        )
        terms = fields.term_rows[bag % len(fields.surface) < events]
        for counts, rows in ((self.ids, ids[ids >= 0]), (self.terms, terms)):
            counts += torch.bincount(torch.as_tensor(rows, device=counts.device), minlength=len(counts))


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

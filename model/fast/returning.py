"""The runtime encoder's layers for one request, reusing the keys and values of the same user's last one.

Each layer sees a window of earlier tokens and no absolute position, so a token's keys and values stay right as the
history moves on. With a window of 2, and a user who returns with two more tokens, only the `*` are computed:

    layer 2            . . * *       . from the cache
    layer 1            . . * *
    layer 0            . . * *
    tokens       a b c d e f g

The cache knows no user. It compares input tokens, and reuses only what comes before the first that differs. So a late
click, a late event or a correction invalidates what follows it, and a wrong match can only cost time.
"""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longhist.model.fast.request_block import RequestBlock, narrow_interests
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import ORGANIC, Tokens
from longhist.model.manifest import Precision
from longhist.model.network.embeddings import Inputs
from longhist.model.network.encoder import Encoder, run_layers

NAMING_TOKENS = 8
"""An entry is found by this many of its last tokens."""
KEPT_WINDOWS = 2
"""Each layer keeps this many windows of tokens: one for the next token, and one so that a late click is cheap."""
KEPT_SECONDS = 900


@dataclass(frozen=True)
class Entry:
    tokens_TI: Floats
    layers: list[Tensor]
    """For each layer, the keys and values of the last tokens: 2, heads, tokens, channels."""
    made_at: float

    @property
    def nbytes(self) -> int:
        return self.tokens_TI.nbytes + sum(layer.nbytes for layer in self.layers)


class KeyValueCache:
    """In place of `Encoder.run_layers`. Threads may share one. When it is full, the oldest entry goes."""

    def __init__(self, encoder: Encoder, precision: Precision, max_bytes: int) -> None:
        """Make it before the encoder is tuned."""
        self.blocks = [RequestBlock(encoder, depth, precision) for depth in range(len(encoder.blocks))]
        self._narrow_II = narrow_interests(encoder)
        self._max_bytes, self.nbytes = max_bytes, 0
        self._entries, self._lock = OrderedDict[bytes, Entry](), threading.Lock()

    def __call__(self, encoder: Encoder, inputs: Inputs, tokens: Tokens) -> tuple[Tensor, Tensor]:
        pooled_TI = inputs.tokens_TI @ self._narrow_II
        if len(tokens.outputs) > 1:
            return run_layers(encoder, inputs, tokens)[0], pooled_TI
        tokens_TI, count, window = inputs.tokens_TI.numpy(), len(tokens.role), encoder.window
        # Clicks play no part in a name, so that an entry is still found after one.
        names_T2 = np.where(tokens.role[:, None] <= ORGANIC, tokens_TI[:, :2], inputs.items_TI.numpy()[:, :2])
        cached, cached_stop, same = self._find(names_T2, tokens_TI, is_full=count > encoder.reach)

        # From the top down: a layer's queries are the tokens whose keys the layer above lacks.
        spans, first_query = list[tuple[Tensor | None, int]](), count - 1
        for depth in reversed(range(len(self.blocks))):
            first_new, earlier_2HKC = max(0, first_query - window), None
            if cached and (cached_start := cached_stop - cached[depth].shape[2]) <= first_new < min(same, first_query):
                first_new = min(same, first_query)
                earlier_2HKC = cached[depth][:, :, : first_new - cached_start]
            spans.insert(0, (earlier_2HKC, count - first_query))
            first_query = first_new

        # All are widened, since a product of few rows is rounded differently.
        x_TD, kept = encoder.widen(inputs.tokens_TI).numpy()[first_query:], []
        for depth, (block, (earlier_2HKC, queries)) in enumerate(zip(self.blocks, spans, strict=True)):
            x_TD, kv_2HKC = block(x_TD, tokens_TI, earlier_2HKC, queries)
            # Only what depends on nothing before these tokens, since no more than these will be compared.
            keep = min(KEPT_WINDOWS, len(spans) - depth) * window + 1
            kept.append(kv_2HKC[:, :, -keep:].clone())
        self._add(_name(names_T2), Entry(tokens_TI, kept, time.monotonic()))
        return torch.from_numpy(x_TD[-1:]), pooled_TI

    def _find(self, names_T2: Floats, tokens_TI: Floats, *, is_full: bool) -> tuple[list[Tensor], int, int]:
        """An earlier request's layers; and, among these tokens, where its own ended and the first that differs."""
        with self._lock:
            stop = next((stop for stop in range(len(tokens_TI), 1, -1) if _name(names_T2[:stop]) in self._entries), 0)
            if not stop:
                return [], 0, 0
            entry = self._remove(_name(names_T2[:stop]))
        dropped = len(entry.tokens_TI) - stop
        # Tokens may have left at the start only because they are out of reach.
        if dropped < 0 or (dropped and not is_full):
            return [], 0, 0
        differs = (entry.tokens_TI[dropped:] != tokens_TI[:stop]).any(axis=1)
        return entry.layers, stop, int(differs.argmax()) if differs.any() else stop

    def _add(self, name: bytes, entry: Entry) -> None:
        with self._lock:
            if name in self._entries:
                self._remove(name)
            self._entries[name] = entry
            self.nbytes += entry.nbytes
            while self._entries:
                name, oldest = next(iter(self._entries.items()))
                if self.nbytes <= self._max_bytes and oldest.made_at > entry.made_at - KEPT_SECONDS:
                    break
                self._remove(name)

    def _remove(self, name: bytes) -> Entry:
        entry = self._entries.pop(name)
        self.nbytes -= entry.nbytes
        return entry


def _name(names_T2: Floats) -> bytes:
    """Without the last token, which is the request's own and may never become an event."""
    return names_T2[-NAMING_TOKENS - 1 : -1].tobytes()

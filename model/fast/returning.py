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
from typing import cast

import numpy as np
import torch
from torch import Tensor

from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import ORGANIC, Tokens
from longhist.model.network.embeddings import Inputs
from longhist.model.network.encoder import Block, Encoder, run_layers

NAMING_TOKENS = 8
"""An entry is found by this many of its last tokens."""
KEPT_WINDOWS = 2
"""Each layer keeps this many windows of tokens: one for the next token, and one so that a late click is cheap."""
KEPT_SECONDS = 900
QUERIES_PER_TILE = 24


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

    def __init__(self, encoder: Encoder, dtype: torch.dtype, max_bytes: int) -> None:
        self._dtype, self._max_bytes, self.nbytes = dtype, max_bytes, 0
        self._entries, self._lock = OrderedDict[bytes, Entry](), threading.Lock()
        position_T = torch.arange(QUERIES_PER_TILE + encoder.window, dtype=torch.float64)
        distance_QK, self._window = position_T[-QUERIES_PER_TILE:, None] - position_T, encoder.window
        unseen_QK = (distance_QK < 0) | (distance_QK > encoder.window)
        self._bias_HQK = (-torch.tensor(encoder.slopes)[:, None, None] * distance_QK).masked_fill(unseen_QK, -torch.inf)

    def __call__(self, encoder: Encoder, inputs: Inputs, tokens: Tokens) -> tuple[Tensor, Tensor]:
        if len(tokens.outputs) > 1:
            return run_layers(encoder, inputs, tokens)
        tokens_TI, count, window = inputs.tokens_TI.numpy(), len(tokens.role), encoder.window
        # Clicks play no part in a name, so that an entry is still found after one.
        names_T2 = np.where(tokens.role[:, None] <= ORGANIC, tokens_TI[:, :2], inputs.items_TI.numpy()[:, :2])
        cached, cached_stop, same = self._find(names_T2, tokens_TI, is_full=count > encoder.reach)

        # From the top down: a layer's queries are the tokens whose keys the layer above lacks.
        spans, first_query = list[tuple[int, int, int]](), count - 1
        for depth in reversed(range(len(encoder.blocks))):
            first_key = first_new = max(0, first_query - window)
            if cached and cached_stop - cached[depth].shape[2] <= first_key:
                first_new = max(first_key, min(same, first_query))
            spans.insert(0, (first_key, first_new, first_query))
            first_query = first_new

        pooled_TD = encoder.widen(inputs.tokens_TI)
        x_TD, kept = pooled_TD[first_query:], []
        for depth, (first_key, first_new, first_query) in enumerate(spans):
            block, queries = cast(Block, encoder.blocks[depth]), slice(first_query - first_new, None)
            q_QHC, *new_KHC = block.project(x_TD, queries)
            kv_2HKC = torch.stack(new_KHC).transpose(1, 2).to(self._dtype)
            if first_new > first_key:
                cached_start = cached_stop - cached[depth].shape[2]
                kv_2HKC = torch.cat([cached[depth][:, :, : first_new - cached_start], kv_2HKC], 2)
            x_TD = block.mix(x_TD[queries], self._attend(q_QHC, kv_2HKC[:, :, first_key - count :]))
            # Only what depends on nothing before these tokens, since no more than these will be compared.
            keep = min(KEPT_WINDOWS, len(spans) - depth) * window + 1
            kept.append(kv_2HKC[:, :, -keep:].clone())
        self._add(_name(names_T2), Entry(tokens_TI, kept, time.monotonic()))
        return x_TD[-1:], pooled_TD

    def _attend(self, q_QHC: Tensor, kv_2HKC: Tensor) -> Tensor:
        """In fp64, so that how many tokens came from the cache cannot tip the rounding of the next int8 layer."""
        q_HQC, (k_HKC, v_HKC), tiles = q_QHC.double().transpose(0, 1), kv_2HKC.double(), []
        earlier = k_HKC.shape[1] - len(q_QHC)
        for first in range(0, len(q_QHC), QUERIES_PER_TILE):
            queries = slice(first, first + QUERIES_PER_TILE)
            keys = slice(max(0, earlier + first - self._window), earlier + queries.stop)
            logits_HQK = torch.bmm(q_HQC[:, queries], k_HKC[:, keys].mT)
            logits_HQK += self._bias_HQK[:, -logits_HQK.shape[1] :, -logits_HQK.shape[2] :]
            tiles.append(torch.bmm(logits_HQK.softmax(-1), v_HKC[:, keys]).transpose(0, 1))
        return torch.cat(tiles).float()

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

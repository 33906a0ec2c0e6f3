"""The tuned plan of a pass: only the tokens that an output depends on, and only the keys that can matter to them."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from longhist.model.inputs.history import Ints
from longhist.model.inputs.views import Tokens
from longhist.model.network.encoder import Attend, AttentionPlan, Block, Encoder
from longhist.model.transfer import upload

NEGLIGIBLE = 1e-3
"""The most of a head's attention that can lie beyond its band."""

Kernel = Callable[[Encoder, Tokens, Ints, Ints], Attend]
"""Prepares the attention of some of the tokens, the queries, to some others, the keys."""


def bands_of(encoder: Encoder, *, frozen: bool) -> Ints:
    """How far back each head looks. Its logits are bounded, so past this ALiBi outweighs any key's content.

    The bound is √C times a learned gain below 1. Where the weights are `frozen`, the gains narrow the bands.
    """
    gain_H = np.ones(len(encoder.slopes))
    if frozen and encoder.blocks:
        sharpness_LH1 = torch.stack([cast(Block, block).sharpness.detach() for block in encoder.blocks])
        gain_H = sharpness_LH1.amax((0, 2)).sigmoid().cpu().numpy()
    span_H = 2 * gain_H * math.sqrt(encoder.channels) - math.log(NEGLIGIBLE)
    return np.minimum(np.ceil(span_H / np.maximum(encoder.slopes, 1e-30)), encoder.window).astype(np.int64)


def earliest_seen(encoder: Encoder, tokens: Tokens) -> Ints:
    """For each token, the first position that it attends to."""
    return np.maximum(tokens.segment_start, tokens.position - encoder.window)


def tuned_plan(kernel: Kernel, encoder: Encoder, tokens: Tokens) -> AttentionPlan:
    """Work back from the outputs: a layer's queries are the keys that the layer above needs."""
    count, tensor = len(tokens.position), partial(upload, device=encoder.device)
    queries, outputs = np.unique(tokens.outputs, return_inverse=True)
    layers: list[tuple[Tensor | slice, Attend]] = []
    for depth in reversed(range(len(encoder.blocks))):
        keys = _keys_seen(encoder, tokens, queries) if depth > encoder.pooled_depth else np.arange(count)
        if len(keys) > len(queries):
            layers.append((tensor(np.searchsorted(keys, queries)), kernel(encoder, tokens, queries, keys)))
        elif layers and isinstance(layers[-1][0], slice):
            layers.append(layers[-1])
        else:
            layers.append((slice(None), kernel(encoder, tokens, queries, keys)))
        queries = keys
    return AttentionPlan(layers[::-1], tensor(outputs if layers else tokens.outputs))


def _keys_seen(encoder: Encoder, tokens: Tokens, queries: Ints) -> Ints:
    first_key, places = tokens.position.searchsorted(earliest_seen(encoder, tokens)[queries]), len(tokens.position) + 1
    edges = np.bincount(first_key, minlength=places) - np.bincount(queries + 1, minlength=places)
    return np.flatnonzero(edges.cumsum())

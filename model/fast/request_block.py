"""A block of the runtime encoder, for the few tokens of one request on a CPU. `Block` is its plain twin.

At this length a call costs more than its arithmetic, so there are few, and they are numpy's, which cost less than
torch's. Each token is computed by itself: how many others came from the cache cannot change its result by a bit, and
so cannot tip the rounding of the next int8 layer.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.fast.linear import KERNELS
from longhist.model.inputs.tokenizer import Floats
from longhist.model.manifest import Precision
from longhist.model.network.encoder import Block, Encoder

EPSILON = 1e-6


class RequestBlock:
    """Make it while the encoder's weights are plain. It uses the block's later layers as they are when it runs."""

    def __init__(self, encoder: Encoder, depth: int, precision: Precision) -> None:
        self._block = block = cast(Block, encoder.blocks[depth])
        self._window, self._is_first = encoder.window, depth == 0
        self._dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self._attention_gain_D, self._feed_forward_gain_D = map(
            _weight_of, (block.attention_norm, block.feed_forward_norm)
        )
        self._query_length_H = block.sharpness.detach()[:, 0].sigmoid().numpy() * math.sqrt(encoder.channels)
        self._bias_H1W = np.array(encoder.slopes, "f")[:, None, None] * np.arange(-encoder.window, 1, dtype="f")

        weight_OD = torch.cat([torch.from_numpy(_weight_of(layer)) for layer in (block.query, block.key_value)])
        if self._is_first:  # its states are a linear map of tokens that are many times narrower
            weight_OD = weight_OD * torch.from_numpy(self._attention_gain_D) @ encoder.widen.weight.detach()
        self.query_key_value: Callable[[Tensor], Tensor] = (
            partial(F.linear, weight=weight_OD) if precision == "fp32" else KERNELS[precision](weight_OD)
        )

    def __call__(
        self, x_TD: Floats, tokens_TI: Floats, earlier_2HKC: Tensor | None, queries: int
    ) -> tuple[Floats, Tensor]:
        """The next states of the last `queries` tokens, and the keys and values of the earlier ones and of these."""
        scale_T1 = _inverse_rms(x_TD)
        normed = tokens_TI[-len(x_TD) :] * scale_T1 if self._is_first else x_TD * scale_T1 * self._attention_gain_D
        qkv_T3HC = self.query_key_value(torch.from_numpy(normed)).float().numpy()
        qkv_T3HC = qkv_T3HC.reshape(len(x_TD), 3, self._block.heads, -1)
        q_QHC, k_THC = qkv_T3HC[-queries:, 0], qkv_T3HC[:, 1]
        q_QHC *= (self._query_length_H / _lengths(q_QHC))[..., None]
        k_THC *= (1 / _lengths(k_THC))[..., None]

        kv_2HKC = torch.from_numpy(qkv_T3HC[:, 1:].transpose(1, 2, 0, 3)).to(self._dtype)
        kv_2HKC = kv_2HKC if earlier_2HKC is None else torch.cat([earlier_2HKC, kv_2HKC], 2)
        x_QD = x_TD[-queries:] + self._block.out(torch.from_numpy(self._attend(q_QHC, kv_2HKC))).float().numpy()
        hidden = self._block.up(torch.from_numpy(x_QD * _inverse_rms(x_QD) * self._feed_forward_gain_D))
        x_QD += self._block.down(F.gelu(hidden)).float().numpy()
        return x_QD, kv_2HKC

    def _attend(self, q_QHC: Floats, kv_2HKC: Tensor) -> Floats:
        """Each query meets its own window of W keys, the last of which is its own."""
        (queries, heads, channels), keys = q_QHC.shape, len(q_QHC) + self._window
        missing = max(0, keys - kv_2HKC.shape[2])  # at the start of a history
        padded_2HKC = np.empty((2, heads, keys, channels), np.float32)
        padded_2HKC[:, :, :missing] = 0
        torch.from_numpy(padded_2HKC[:, :, missing:]).copy_(kv_2HKC[:, :, -keys:])
        shape, strides = (2, heads, queries, self._window + 1, channels), padded_2HKC.strides
        k_HQWC, v_HQWC = np.ndarray(shape, np.float32, padded_2HKC, strides=strides[:3] + strides[2:])

        # Logits are bounded, so the softmax need not subtract their maximum.
        weights_HQW = np.exp((k_HQWC @ q_QHC.transpose(1, 0, 2)[..., None])[..., 0] + self._bias_H1W)
        if missing:
            weights_HQW *= np.add.outer(np.arange(queries), np.arange(self._window + 1)) >= missing
        weights_HQW /= weights_HQW.sum(2, keepdims=True)
        attended_QHC = np.empty_like(q_QHC)
        np.matmul(weights_HQW[:, :, None], v_HQWC, out=attended_QHC.transpose(1, 0, 2)[:, :, None])
        return attended_QHC.reshape(queries, -1)


@torch.no_grad()
def narrow_interests(encoder: Encoder) -> Tensor:
    """The runtime encoder's interests read widened tokens, which span only I of the D dimensions.

    This moves their weights to a basis of that span, and returns the map from tokens to it. Results stay the same.
    """
    basis_DI, to_basis_II = torch.linalg.qr(encoder.widen.weight.double())
    scale = math.sqrt(len(to_basis_II) / len(basis_DI))  # so that a state's mean square stays what it was
    if interests := encoder.interests:
        for weight in (interests.queries, interests.values):
            weight.data = (weight.double() @ basis_DI / scale).float()
    return torch.mul(to_basis_II.T, scale).float()


def _weight_of(layer: nn.Module) -> Floats:
    return layer.get_parameter("weight").detach().numpy()


def _inverse_rms(x_TD: Floats) -> Floats:
    return np.asarray((np.vecdot(x_TD, x_TD)[:, None] / x_TD.shape[1] + EPSILON) ** -0.5)


def _lengths(x_THC: Floats) -> Floats:
    return np.asarray(np.sqrt(np.vecdot(x_THC, x_THC)) + EPSILON)

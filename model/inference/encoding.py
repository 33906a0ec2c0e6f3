"""Histories in, vectors out."""

import copy
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from longhist.model import weights
from longhist.model.fast.agreement import agrees
from longhist.model.fast.apply import tune
from longhist.model.fast.precision import find_device, precisions_for
from longhist.model.inputs.history import Ints, Timelines
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Views, pack
from longhist.model.manifest import ModelError, Precision
from longhist.model.network.encoder import Encoder
from longhist.model.network.model import Encoded, Model

log = logging.getLogger(__name__)

CPU_BATCH_VALUES = 2**20
"""Tokens times width: a batch's activations should stay in the cache."""
GPU_BATCH_TOKENS = 65_536
CHECKED_SEGMENTS = 8

OnTokens = Callable[[int], object] | None


class Runner:
    """Runs one of a model's encoders over views, in batches of bounded size."""

    def __init__(self, model: Model, encoder: Encoder, precisions: Sequence[Precision] | None = None) -> None:
        """It uses the first of `precisions`, by default the fastest that suits. With none, it is the plain model.

        On a GPU it compares its first results with the plain model's, and moves on to the next until they agree.
        """
        self._model, self._encoder, self._lock = model, encoder, threading.Lock()
        on_gpu = encoder.device.type == "cuda"
        precisions = precisions_for(model.manifest, encoder.device) if precisions is None else precisions
        self.precision: Precision = precisions[0] if precisions else "fp32"
        self.batch_tokens = GPU_BATCH_TOKENS if on_gpu else CPU_BATCH_VALUES // max(model.manifest.size.width, 256)
        self.unchecked = precisions if on_gpu else ()
        if not precisions:
            self.batch_tokens = 256
        elif not on_gpu:
            tune(encoder, self.precision)

    @torch.inference_mode()
    def vectors(self, timelines: Timelines, views: Views, on_tokens: OnTokens = None) -> Tensor:
        """Each view's vector, or zeros if it has no tokens."""
        vectors_VX = torch.zeros(len(views.empty), self._model.manifest.width, device=self._encoder.device)
        for served, history in self.batches(timelines, views, on_tokens):
            vectors_VX[torch.as_tensor(served).to(vectors_VX.device, non_blocking=True)] = self._model.vectors(history)
        return vectors_VX

    @torch.inference_mode()
    def batches(self, timelines: Timelines, views: Views, on_tokens: OnTokens = None) -> Iterator[tuple[Ints, Encoded]]:
        """Each pass of the encoder, with the views that it serves."""
        with self._lock:
            if self.unchecked and len(views.sizes):
                self._settle(timelines, views)
        waiting = list(pairwise(pack(views.sizes, self.batch_tokens)))[::-1]
        while waiting:
            begin, end = waiting.pop()
            try:
                batch = self._run(self._encoder, timelines, views, begin, end)
            except torch.OutOfMemoryError:
                if end - begin == 1:
                    raise ModelError("The GPU has too little free memory for a single history.") from None
                self.batch_tokens = int(views.sizes[begin:end].sum()) // 2
                log.warning("Out of GPU memory. Batches now have %d tokens.", self.batch_tokens)
                waiting = list(pairwise(begin + cut for cut in pack(views.sizes[begin:], self.batch_tokens)))[::-1]
                continue
            yield batch
            if on_tokens:
                on_tokens(int(views.sizes[begin:end].sum()))

    def _run(self, encoder: Encoder, timelines: Timelines, views: Views, begin: int, end: int) -> tuple[Ints, Encoded]:
        served, tokens = views.tokens(begin, end)
        rows, event = np.unique(tokens.event, return_inverse=True)
        events = self._model.events(timelines.events.take(rows))
        return served, self._model.encode(encoder, events, replace(tokens, event=event))

    def _settle(self, timelines: Timelines, views: Views) -> None:
        sample = min(CHECKED_SEGMENTS, len(views.sizes))

        def outputs(encoder: Encoder, begin: int, end: int) -> Floats:
            return self._run(encoder, timelines, views, begin, end)[1].outputs_VO.cpu().numpy()

        plain = np.concatenate([outputs(self._encoder, segment, segment + 1) for segment in range(sample)])
        paths: list[tuple[Precision, bool]] = [*((precision, True) for precision in self.unchecked), ("fp32", False)]
        for precision, compiled in paths:
            tuned = copy.deepcopy(self._encoder)
            tune(tuned, precision, compiled=compiled)
            try:
                if agrees(outputs(tuned, 0, sample), plain):
                    self._encoder, self.precision, self.unchecked = tuned, precision, ()
                    return
                log.warning("In %s, this device does not give the plain model's vectors.", precision)
            except RuntimeError as error:
                log.warning("The %s kernels do not run on this device: %s", precision, str(error).partition("\n")[0])
        raise ModelError(f"No fast path on {self._encoder.device} gives the plain model's vectors. Use the CPU.")


class BatchEncoder:
    """The offline encoder of one model version."""

    def __init__(self, model: Model, precisions: Sequence[Precision] | None = None) -> None:
        if model.offline is None:
            raise ModelError(f"Model {model.manifest.model_version} has no offline encoder, so it makes no vectors.")
        self.manifest, self.runner = model.manifest, Runner(model, model.offline, precisions)

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", plain: bool = False) -> Self:
        """`plain` gives the fp32 model as it is written, which the tuned one is held to."""
        return cls(weights.load(Path(folder), find_device(device), weights.FOR_ENCODING), () if plain else None)

    def encode(self, histories: Timelines, on_tokens: OnTokens = None) -> Floats:
        """One vector for each history. None may be empty."""
        histories = histories.newest(self.manifest.surfaces, self.manifest.max_tokens)
        if not histories.lengths.all():
            raise ValueError("An empty history has no vector.")
        return self.runner.vectors(histories, Views.of_all(histories, self.manifest), on_tokens).cpu().numpy()

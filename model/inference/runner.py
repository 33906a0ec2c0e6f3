"""An encoder's passes over views, in batches of bounded size.

On a GPU, workers tokenize each batch, count its counters and plan its attention. The calling thread only copies
arrays and launches kernels, and a result comes back while later batches run.
"""

import copy
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from longhist.model.counters.features import Features
from longhist.model.counters.population import Statistics
from longhist.model.fast.agreement import agrees
from longhist.model.fast.apply import tune
from longhist.model.fast.layer_check import KernelError
from longhist.model.fast.precision import precisions_for
from longhist.model.inputs.history import Ints, Timelines
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Tokens, Views, own_events, pack
from longhist.model.manifest import ModelError, Precision
from longhist.model.network.encoder import Encoder
from longhist.model.network.model import Encoded, Model, Tokenized
from longhist.model.transfer import Download, upload
from longhist.model.workers import in_parallel, workers_for

log = logging.getLogger(__name__)

CPU_BATCH_VALUES = 2**20
"""Tokens times width: a batch's activations should stay in the cache."""
GPU_BATCH_TOKENS = 65_536
TOKENIZED_AT_ONCE = 32_768
"""At least. A CPU's passes are much smaller, and each would hash most of the same strings again."""
CHECKED_SEGMENTS = 8
TRIAL_TOKENS = 16_384
"""Kernels are tuned to the batch that they are compiled for, so the check runs a large one if it can."""

OnTokens = Callable[[int], object] | None


@dataclass
class Job:
    """Views for an encoder to run over."""

    timelines: Timelines
    views: Views

    def count(self, served: Ints, statistics: Statistics | None, tokens: Tokens) -> Features | None:
        """Called by a worker, ahead of each pass, for the counters of the views that it serves."""
        return None


@dataclass
class VectorsJob(Job):
    model: Model
    vectors: Floats = field(init=False)
    """Workers fill in the counters. A view with no tokens keeps its zeros."""

    def __post_init__(self) -> None:
        self.vectors = np.zeros((len(self.views.empty), self.model.manifest.width), np.float32)

    @property
    def counters(self) -> Floats:
        return self.vectors[:, self.model.manifest.size.output_width :]

    def count(self, served: Ints, statistics: Statistics | None, tokens: Tokens) -> None:
        self.counters[served] = self.model.counters(statistics, tokens)


@dataclass(frozen=True)
class ComingVectors:
    job: VectorsJob
    outputs: Download

    def result(self) -> Floats:
        """It waits for the device, so call it a batch later, or in another thread."""
        self.job.vectors[:, : self.job.model.manifest.size.output_width] = self.outputs.result()
        return self.job.vectors


@dataclass(frozen=True)
class Pass:
    segments: range
    served: Ints
    tokens: Tokens
    features: Features | None


@dataclass(frozen=True)
class Batch:
    """The host's work for some passes, which share their events."""

    events: Tokenized
    passes: list[Pass]


AnyJob = TypeVar("AnyJob", bound=Job)


class Runner:
    """Runs one of a model's encoders over views, in passes of bounded size."""

    def __init__(self, model: Model, encoder: Encoder, precisions: Sequence[Precision] | None = None) -> None:
        """It uses the first of `precisions`, by default the fastest that suits. With none, it is the plain model.

        On a GPU it compares its first results with the plain model's, and moves on to the next until they agree.
        """
        self._model, self._encoder, self._lock = model, encoder, threading.Lock()
        on_gpu = encoder.device.type == "cuda"
        precisions = precisions_for(model.manifest, encoder.device) if precisions is None else precisions
        self.precision: Precision = precisions[0] if precisions else "fp32"
        self.batch_tokens = GPU_BATCH_TOKENS if on_gpu else CPU_BATCH_VALUES // max(model.manifest.size.width, 256)
        self.workers = workers_for(encoder.device)
        self.unchecked = precisions if on_gpu else ()
        if not precisions:
            self.batch_tokens = 256
        elif not on_gpu:
            tune(encoder, self.precision)

    def vectors(self, timelines: Timelines, views: Views, on_tokens: OnTokens = None) -> Floats:
        """Each view's vector, or zeros if it has no tokens."""
        ((job, outputs_VO),) = self.outputs([VectorsJob(timelines, views, self._model)], on_tokens)
        return ComingVectors(job, Download(outputs_VO)).result()

    def batches(self, timelines: Timelines, views: Views) -> Iterator[tuple[Ints, Encoded]]:
        """Each pass of the encoder, with the views that it serves. It starts no workers, so it suits one request."""
        job = Job(timelines, views)
        for segments in self._batches_of(job):
            yield from ((each.served, encoded) for each, encoded in self._run(job, self._prepare(job, segments)))

    @torch.inference_mode()
    def outputs(self, jobs: Iterable[AnyJob], on_tokens: OnTokens = None) -> Iterator[tuple[AnyJob, Tensor]]:
        """Each job, with the encoder's output for each of its views, or zeros for one with no tokens."""
        device = self._encoder.device
        for job, passes in self.passes(jobs):
            outputs_VO = torch.zeros(len(job.views.empty), self._model.manifest.size.output_width, device=device)
            for each, encoded in passes:
                outputs_VO.index_copy_(0, upload(each.served, device), encoded.outputs_VO.float())
                if on_tokens:
                    on_tokens(int(job.views.sizes[each.segments.start : each.segments.stop].sum()))
            yield job, outputs_VO

    def passes(self, jobs: Iterable[AnyJob]) -> Iterator[tuple[AnyJob, Iterator[tuple[Pass, Encoded]]]]:
        """Each job with its passes, which must be drawn before the next job. Workers run on into later jobs."""

        def parts(job: AnyJob) -> list[tuple[AnyJob, int, range]]:
            batches = self._batches_of(job) or [range(0)]
            return [(job, len(batches), segments) for segments in batches]

        def prepare(part: tuple[AnyJob, int, range]) -> tuple[AnyJob, int, Batch | None]:
            job, count, segments = part
            return job, count, self._prepare(job, segments) if segments else None

        prepared = in_parallel(prepare, chain.from_iterable(map(parts, jobs)), self.workers)
        for job, count, first in prepared:
            others = (batch for *_, batch in islice(prepared, count - 1))
            yield job, (each for batch in chain([first], others) if batch for each in self._run(job, batch))

    def _batches_of(self, job: Job) -> list[range]:
        with self._lock:
            if self.unchecked and len(job.views.sizes):
                self._settle(job.timelines, job.views)
        return _cut(job.views, range(len(job.views.sizes)), max(self.batch_tokens, TOKENIZED_AT_ONCE))

    def _prepare(self, job: Job, segments: range) -> Batch:
        parts = _cut(job.views, segments, self.batch_tokens)
        served, tokens = zip(*(job.views.tokens(part.start, part.stop) for part in parts), strict=True)
        rows, tokens_in_rows = own_events(job.timelines, tokens)
        events = self._model.tokenized(rows)
        with torch.inference_mode():
            passes = [
                Pass(part, views, self._encoder.planned(some), job.count(views, events.statistics, some))
                for part, views, some in zip(parts, served, tokens_in_rows, strict=True)
            ]
        return Batch(events, passes)

    def _run(self, job: Job, batch: Batch) -> Iterator[tuple[Pass, Encoded]]:
        events = None
        for each in batch.passes:
            try:
                with torch.inference_mode():
                    events = events or self._model.embedded(batch.events)
                    encoded = self._model.encode(self._encoder, events, each.tokens)
            except torch.OutOfMemoryError:
                if len(each.segments) == 1:
                    raise ModelError("The GPU has too little free memory for a single history.") from None
                half = int(job.views.sizes[each.segments.start : each.segments.stop].sum()) // 2
                self.batch_tokens, encoded = min(self.batch_tokens, half), None
                log.warning("Out of GPU memory. Batches now have %d tokens.", self.batch_tokens)
            if encoded:
                yield each, encoded
            else:  # only now, since the exception held the failed pass's memory
                for segments in _cut(job.views, each.segments, self.batch_tokens):
                    yield from self._run(job, self._prepare(job, segments))

    @torch.inference_mode()
    def _settle(self, timelines: Timelines, views: Views) -> None:
        sample = min(CHECKED_SEGMENTS, len(views.sizes))
        trial = max(sample, int(np.searchsorted(views.sizes.cumsum(), TRIAL_TOKENS)))

        def outputs(encoder: Encoder, begin: int, end: int) -> Floats:
            rows, (tokens,) = own_events(timelines, [views.tokens(begin, end)[1]])
            return (
                self._model.encode(encoder, self._model.events(rows), encoder.planned(tokens)).outputs_VO.cpu().numpy()
            )

        plain = np.concatenate([outputs(self._encoder, segment, segment + 1) for segment in range(sample)])
        paths: list[tuple[Precision, bool]] = [*((precision, True) for precision in self.unchecked), ("fp32", False)]
        for precision, compiled in paths:
            tuned = copy.deepcopy(self._encoder)
            tune(tuned, precision, compiled=compiled)
            try:
                if agrees(outputs(tuned, 0, trial)[: len(plain)], plain):
                    self._encoder, self.precision, self.unchecked = tuned, precision, ()
                    return
                log.warning("In %s, this device does not give the plain model's vectors.", precision)
            except (KernelError, RuntimeError) as error:
                log.warning("The %s kernels do not run on this device: %s", precision, str(error).partition("\n")[0])
        raise ModelError(f"No fast path on {self._encoder.device} gives the plain model's vectors. Use the CPU.")


def _cut(views: Views, segments: range, budget: int) -> list[range]:
    return [segments[begin:end] for begin, end in pairwise(pack(views.sizes[segments.start : segments.stop], budget))]

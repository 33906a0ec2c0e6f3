"""Whole histories to the vectors that are cached."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from longhist.model import weights
from longhist.model.fast.memory import keep_freed_memory
from longhist.model.fast.precision import find_device
from longhist.model.inference.runner import ComingVectors, OnTokens, Runner, VectorsJob
from longhist.model.inputs.history import Timelines
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Views
from longhist.model.manifest import ModelError, Precision
from longhist.model.network.model import Model
from longhist.model.transfer import Download
from longhist.model.workers import in_parallel


class BatchEncoder:
    """The offline encoder of one model version."""

    def __init__(self, model: Model, precisions: Sequence[Precision] | None = None) -> None:
        if model.offline is None:
            raise ModelError(f"Model {model.manifest.model_version} has no offline encoder, so it makes no vectors.")
        keep_freed_memory(model.offline)
        self._model, self.manifest, self.runner = model, model.manifest, Runner(model, model.offline, precisions)

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", plain: bool = False) -> Self:
        """`plain` gives the fp32 model as it is written, which the tuned one is held to."""
        return cls(weights.load(Path(folder), find_device(device), weights.FOR_ENCODING), () if plain else None)

    def encode(self, histories: Timelines, on_tokens: OnTokens = None) -> Floats:
        """One vector for each history. None may be empty."""
        (vectors,) = self.encode_each([histories], on_tokens)
        return vectors.result()

    def encode_each(self, chunks: Iterable[Timelines], on_tokens: OnTokens = None) -> Iterator[ComingVectors]:
        """The same for a stream of chunks, with no pause between them."""
        jobs = in_parallel(self._job, chunks, min(self.runner.workers, 1))
        for job, outputs_VO in self.runner.outputs(jobs, on_tokens):
            yield ComingVectors(job, Download(outputs_VO))

    def _job(self, histories: Timelines) -> VectorsJob:
        histories = histories.newest(self.manifest.surfaces, self.manifest.max_tokens)
        if not histories.lengths.all():
            raise ValueError("An empty history has no vector.")
        return VectorsJob(histories, Views.of_all(histories, self.manifest), self._model)

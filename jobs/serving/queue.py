"""The line of requests in front of a worker's one scoring thread."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
from typing import Self

from longhist.jobs.serving.candidates import Candidate
from longhist.jobs.serving.live import Loaded
from longhist.model.inference.scorer import Found
from longhist.model.inputs.requests import Event
from longhist.model.inputs.tokenizer import Floats

SMOOTHING = 0.1


class OverloadedError(Exception):
    """The request would not be scored in time, so it was not scored."""


@dataclass
class Job:
    model: Loaded
    found: Found | None
    recent_events: Sequence[Event]
    context: Event
    candidates: Sequence[Candidate]
    scores: Future[Floats] = field(default_factory=Future)
    model_seconds: float = 0
    """What its batch took in the scorer, once there are scores."""


class ScoringQueue:
    """A batch is whatever came while the last one was scored, so an idle server adds no delay to gather one."""

    def __init__(self, max_batch: int, max_wait: float) -> None:
        self._max_batch, self._max_wait = max_batch, max_wait
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._seconds_per_batch = 0.0
        self._thread = Thread(target=self._work, name="scoring", daemon=True)

    async def score(self, job: Job) -> Floats:
        """A request that is unlikely to start within `max_wait` is shed at once, and any other when that has passed."""
        if self._waiting.qsize() // self._max_batch * self._seconds_per_batch > self._max_wait:
            raise OverloadedError
        loop, is_settled = asyncio.get_running_loop(), asyncio.Event()
        job.scores.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(is_settled.set))
        deadline = loop.call_later(self._max_wait, job.scores.cancel)  # too late once it runs
        self._waiting.put(job)
        await is_settled.wait()
        deadline.cancel()
        if job.scores.cancelled():
            raise OverloadedError
        return job.scores.result()

    def score_here(self, job: Job) -> Floats:
        """For a request that is alone in its worker. It holds up no other, and is spared waking two threads."""
        self._run([job])
        return job.scores.result()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get()]
            taken += [self._waiting.get() for _ in range(min(self._waiting.qsize(), self._max_batch - 1))]
            if jobs := [job for job in taken if job and job.scores.set_running_or_notify_cancel()]:
                self._run(jobs)
            if taken[-1] is None:
                return

    def _run(self, jobs: list[Job]) -> None:
        start = time.perf_counter()
        jobs.sort(key=lambda job: id(job.model))
        for _, batch in itertools.groupby(jobs, lambda job: id(job.model)):
            _score(list(batch))
        self._seconds_per_batch += SMOOTHING * (time.perf_counter() - start - self._seconds_per_batch)


def _score(jobs: Sequence[Job]) -> None:
    """One model version's jobs. A job that fails takes no other with it."""
    model = jobs[0].model
    try:
        requests = [
            (job.found, job.recent_events, job.context, model.candidates.embed(job.candidates, job.context["surface"]))
            for job in jobs
        ]
        start = time.perf_counter()
        for job, scores in zip(jobs, model.scorer.score_many(requests), strict=True):
            job.model_seconds = time.perf_counter() - start
            job.scores.set_result(scores)
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].scores.set_exception(error)
        else:
            for job in jobs:
                _score([job])

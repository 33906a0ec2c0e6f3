import asyncio
import threading
from datetime import timedelta

import pytest
from made_up_events import made_up_rows, manifest_of, random_model

from longhist.jobs.serving.candidates import CandidateCache
from longhist.jobs.serving.live import Loaded
from longhist.jobs.serving.queue import Job, OverloadedError, ScoringQueue
from longhist.model import Scorer
from longhist.model.inference.catalog import Catalog

RECENT = made_up_rows(0, [20])
CONTEXT = {"timestamp": RECENT[-1]["timestamp"] + timedelta(1), "surface": "feed"}


class Watched(Scorer):
    """It notes its batches and what it embeds, and scores only while `free` is set."""

    def __init__(self, seed=0):
        self.manifest = manifest_of()
        super().__init__(random_model(self.manifest, seed), Catalog())
        self.batches, self.embedded, self.busy, self.free = [], 0, threading.Event(), threading.Event()
        self.free.set()

    def score_many(self, requests):
        self.batches.append(len(requests))
        self.busy.set()
        self.free.wait()
        return super().score_many(requests)

    def embed(self, candidates, surface=None):
        self.embedded += len(candidates)
        return super().embed(candidates, surface)


def loaded(scorer):
    return Loaded(scorer.manifest, scorer, CandidateCache(scorer), None)


async def behind_a_slow_one(queue, model, jobs, wait_for_them):
    model.scorer.free.clear()
    first = asyncio.create_task(queue.score(Job(model, None, [], CONTEXT, ["a"])))
    await asyncio.to_thread(model.scorer.busy.wait)
    others = asyncio.gather(*map(queue.score, jobs), return_exceptions=True)
    await (others if wait_for_them else asyncio.sleep(0))
    model.scorer.free.set()
    return await first, await others


def test_waiting_requests_share_a_batch_by_version_and_a_bad_one_fails_alone():
    one, other = loaded(Watched()), loaded(Watched(1))
    jobs = [Job((one, other)[size % 2], None, RECENT[:size], CONTEXT, ["a", size]) for size in range(6)]
    with ScoringQueue(64, 600) as queue:
        _, (*scores, failure) = asyncio.run(
            behind_a_slow_one(queue, one, [*jobs, Job(other, None, [{}], CONTEXT, [])], False)
        )
    assert (one.scorer.batches, other.scorer.batches[0]) == ([1, 3], 4)
    assert isinstance(failure, ValueError)
    for job, found in zip(jobs, scores, strict=True):
        items = [{"item_id": item} for item in job.candidates]
        assert found == pytest.approx(job.model.scorer.score(None, job.recent_events, CONTEXT, items), abs=1e-6)


def test_request_that_waits_too_long_is_shed_unscored_while_the_one_under_way_finishes():
    model = loaded(Watched())
    with ScoringQueue(1, 1.5) as queue:
        first, others = asyncio.run(behind_a_slow_one(queue, model, [Job(model, None, [], CONTEXT, ["b"])], True))
    assert (len(first), list(map(type, others)), model.scorer.batches) == (1, [OverloadedError], [1])


def test_candidates_are_embedded_once_and_a_full_cache_starts_again():
    scorer, item, many = Watched(), {"item_id": "a", "text": "boots"}, list(range(100))
    cache, counts = CandidateCache(scorer, capacity=104), []
    for candidates in (many, ["a", 7, item, "a"], [dict(item), "a", 3, "b"], ["c", "d", "a"], ["a", "d"], []):
        scorer.embedded = 0
        found = scorer.score(None, [], CONTEXT, cache.embed(candidates, "feed"))
        counts.append(scorer.embedded)
        items = [one if isinstance(one, dict) else {"item_id": one} for one in candidates]
        assert found == pytest.approx(scorer.score(None, [], CONTEXT, items), abs=1e-6)
    assert counts == [100, 2, 1, 3, 0, 0]

"""Scorers that follow the warehouse's rollout by themselves."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Self

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.serving.candidates import CandidateCache
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.exports import Exports
from longhist.model.inference.scorer import CACHE_BYTES, Request, Scorer
from longhist.model.manifest import Manifest

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
RETRY_FACTOR = 20
"""A load that failed is tried again after this many times what it took, which leaves the worker time to score."""


@dataclass(frozen=True)
class Loaded:
    """One model version, ready to score."""

    manifest: Manifest
    scorer: Scorer
    candidates: CandidateCache
    exports: Exports
    """From object storage, the files' local copy lasts as long as this does."""


@dataclass(frozen=True)
class Versions:
    live: Loaded | None = None
    served: Mapping[str, Loaded] = field(default_factory=dict)
    problems: tuple[str, ...] = ()
    """Why this is not what the warehouse serves."""


class LiveScorer:
    """Use it in a `with` block. A thread loads and warms each version once it is served, and swaps when it goes live.

    Whatever fails to load, or if the warehouse cannot be read, the version in use stays in use.
    """

    def __init__(self, config: Config, *, device: str = "cpu", cache_bytes: int = CACHE_BYTES) -> None:
        self._warehouse, self._device, self._cache_bytes = Warehouse(config), device, cache_bytes
        self._stopped, self._failures = threading.Event(), dict[str, tuple[float, str]]()
        self._thread = threading.Thread(target=self._follow, name="follow-rollout", daemon=True)
        self.versions = Versions()
        """Replaced whole, so read it once for each request."""

    def scorer(self) -> Scorer:
        """The live version's. Keep it for one request, and read the vector of its `model_version`."""
        versions = self.versions
        if versions.live is None:
            raise JobError("\n".join(versions.problems))
        return versions.live.scorer

    def catch_up(self) -> None:
        problems: list[str] = []
        with _noting_failure(problems):
            rollout = self._warehouse.rollout.state()
            if rollout.live is None:
                problems.append("No model version is live. Run `longhist promote VERSION`.")
            for version in sorted(rollout.served, key=lambda version: version != rollout.live):
                with _noting_failure(problems):
                    self._update(version, is_live=version == rollout.live)
            kept = {version: loaded for version, loaded in self.versions.served.items() if version in rollout.served}
            self.versions = replace(self.versions, served=kept)
        for problem in set(problems) - set(self.versions.problems):
            log.warning("%s", problem)
        self.versions = replace(self.versions, problems=tuple(problems))

    def __enter__(self) -> Self:
        self.catch_up()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            self.catch_up()

    def _update(self, version: str, *, is_live: bool) -> None:
        """An export that was written again, with newer catalogs, is loaded again."""
        loaded, manifest = self.versions.served.get(version), self._warehouse.exports.manifest(version)
        if not is_live and not manifest.predicts_clicks:
            return  # it is served for its vectors
        if loaded is None or loaded.manifest.checksums != manifest.checksums:
            loaded = self._load(version)
            self.versions = replace(self.versions, served={**self.versions.served, version: loaded})
            log.info("%s is loaded", version)
        if is_live and self.versions.live is not loaded:
            self.versions = replace(self.versions, live=loaded)
            log.info("%s is live", version)

    def _load(self, version: str) -> Loaded:
        start, exports = time.monotonic(), Exports(self._warehouse.uri)
        retry_at, problem = self._failures.get(version, (start, ""))
        if start < retry_at:
            raise JobError(problem)
        try:
            folder = exports.folder(version)
            scorer = Scorer.load(folder, device=self._device, cache_bytes=self._cache_bytes)
            manifest = Manifest.read(folder)
            _warm(scorer, manifest)
        except Exception as error:
            self._failures[version] = start + min(RETRY_FACTOR * (time.monotonic() - start), 300), str(error)
            raise
        return Loaded(manifest, scorer, CandidateCache(scorer), exports)


@contextlib.contextmanager
def _noting_failure(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it was, scoring goes on, and the next poll tries again
        problems.append(str(error))


def _warm(scorer: Scorer, manifest: Manifest) -> None:
    """The first calls compile kernels and read the weights in."""
    now, surfaces = datetime.now(UTC), list(manifest.surfaces)
    events = [
        {
            "timestamp": now - timedelta(minutes=1 + number),
            "surface": surfaces[number % len(surfaces)],
            "item_id": number,
            "text": f"item {number}",
            "clicked": number % 7 == 0,
        }
        for number in range(scorer.max_recent_events)
    ]
    requests: list[Request] = [(None, events[:count], {}, events) for count in (len(events), 10, 0)]
    scorer.score_many(requests)
    for request in requests:
        scorer.score(*request)

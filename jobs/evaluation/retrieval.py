"""A retrieval-only version's report: its recall beside that of popularity and of an SVD."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from longhist.jobs.config import Config
from longhist.jobs.evaluation.held_out import held_out_period
from longhist.jobs.evaluation.recall import TOP, Recall, RecallSample
from longhist.jobs.evaluation.report import FORMAT_VERSION, closing, section
from longhist.jobs.evaluation.verdicts import Verdict
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.retrieval import Retriever
from longhist.model.manifest import Manifest


@dataclass(frozen=True, kw_only=True)
class RecallReport:
    format_version: int = FORMAT_VERSION
    model_version: str
    report: str = ""
    tested_on: tuple[datetime, datetime]
    users: int
    engagements: int
    candidates: int
    recall: dict[str, dict[str, Recall]]  # by the number of items retrieved, and by method
    gate: Verdict | None = None

    @property
    def summary(self) -> str:
        found = {method: f"{recall.percent:.1f}%" for method, recall in self.recall[str(TOP[0])].items()}
        return (
            f"The cached vector's top {TOP[0]} items hold {found['model']} of users' later engagements, against "
            f"{found['popularity']} for popularity and {found['svd']} for an SVD."
        )

    def __str__(self) -> str:
        tested = f"{self.engagements:,} engagements of {self.users:,} users, among {self.candidates:,} items"
        tables = [line for top, rows in self.recall.items() for line in section(f"Recall at {top}, %", rows)]
        return "\n".join(
            [self.summary, f"{self.model_version} on {tested}.", *tables, *closing(self.gate, self.report)]
        )


class HeldOutEngagements:
    def __init__(
        self,
        config: Config,
        warehouse: Warehouse,
        manifests: Sequence[Manifest],
        start: datetime | None = None,
        end: datetime | None = None,
        device: str | None = None,
    ) -> None:
        self._warehouse, self._device = warehouse, device or config.encode.device
        self._period = held_out_period(manifests, start, end)
        scan = functools.partial(warehouse.timelines.pin().scan, large="skip")
        self.sample = RecallSample.draw(scan, manifests[0], *self._period)

    def ranks(self, version: str) -> NDArray[np.float64]:
        retriever, sample = Retriever.load(self._warehouse.models.folder(version), device=self._device), self.sample
        return sample.ranks(lambda users: retriever.scores(sample.histories.take(users), sample.candidates))

    def report(self, version: str) -> RecallReport:
        sample = self.sample
        ranks = {
            "model": self.ranks(version),
            "popularity": sample.ranks(sample.by_popularity()),
            "svd": sample.ranks(sample.by_svd()),
        }
        return RecallReport(
            model_version=version,
            tested_on=self._period,
            users=sample.later["user"].nunique(),
            engagements=len(sample.later),
            candidates=len(sample.candidates),
            recall={str(top): {name: sample.recall(each < top) for name, each in ranks.items()} for top in TOP},
        )

    def gain(self, candidate: str, live: str) -> Recall:
        """The candidate's recall minus the live version's."""
        new, old = ((self.ranks(version) < TOP[0]).astype(np.int64) for version in (candidate, live))
        return self.sample.recall(new - old)

"""The tables and models: the truth, of which Redis is a cache."""

from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

from longhist.jobs.storage import locate
from longhist.jobs.warehouse.erasures import ErasuresTable
from longhist.jobs.warehouse.events import EventsTable
from longhist.jobs.warehouse.exports import Exports
from longhist.jobs.warehouse.models import Models
from longhist.jobs.warehouse.pins import Pins
from longhist.jobs.warehouse.purges import Purges
from longhist.jobs.warehouse.refreshes import Refreshes
from longhist.jobs.warehouse.rollout import RolloutTable
from longhist.jobs.warehouse.timelines import TimelinesTable
from longhist.jobs.warehouse.vectors import VectorsTable, cutoff_of
from longhist.model.inputs.history import to_micros

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

    from longhist.jobs.config import Config


class Warehouse:
    def __init__(self, config: "Config") -> None:
        self.uri = config.warehouse
        self.events = EventsTable(self.uri)
        self.erasures = ErasuresTable(self.uri)
        self.timelines = TimelinesTable(self.uri, self.erasures, config.ads_surfaces)
        self.vectors = VectorsTable(self.uri)
        self.rollout = RolloutTable(self.uri)
        self.models = Models(self.uri)
        self.exports = Exports(self.uri)
        self.pins = Pins(self.uri, config.storage.vacuum_after)
        self.purges = Purges(self.uri)
        self.refreshes = Refreshes(self.uri)

    def commit_staged(self, now: datetime) -> int:
        """Commit the vectors that shards have finished, but for those inside the lag. Returns the number of those.

        They come from a clock that ran fast, and would outrank every sound run.
        """
        staged = self.vectors.staged()
        lags = {version: self.models.manifest(version).lag for version in {file.partition for file in staged}}
        early = [file for file in staged if cutoff_of(file) > to_micros(now - lags[file.partition])]
        with self.refreshes.voided({file.partition for file in early}):
            self.vectors.unstage(early)
        self.vectors.commit([file for file in staged if file not in early])
        return sum(file.rows for file in early)

    def compact_vectors(self, model_version: str) -> None:
        if not self.upkeep_is_running():
            self.vectors.compact(model_version, self.erasures.load)

    def upkeep_is_running(self) -> bool:
        """Other jobs then leave compaction to it. Their short rewrites would always beat its long one."""
        return any(pin.job == "upkeep" for pin in self.pins.held())

    @cached_property
    def id(self) -> str:
        """It survives a move or a copy, and tells Redis whose keys it holds."""
        return self.rollout.table.id()

    @cached_property
    def storage(self) -> "AbstractFileSystem":
        """For checkpoints and reports, with paths relative to the warehouse."""
        from fsspec.implementations.arrow import ArrowFSWrapper
        from fsspec.implementations.dirfs import DirFileSystem

        files, path = locate(self.uri)
        return DirFileSystem(path, ArrowFSWrapper(files))

"""The tables and models: the truth, of which Redis is a cache."""

from functools import cached_property
from typing import TYPE_CHECKING

from longhist.jobs.storage import locate
from longhist.jobs.warehouse.erasures import ErasuresTable
from longhist.jobs.warehouse.events import EventsTable
from longhist.jobs.warehouse.exports import Exports
from longhist.jobs.warehouse.models import Models
from longhist.jobs.warehouse.rollout import RolloutTable
from longhist.jobs.warehouse.timelines import TimelinesTable
from longhist.jobs.warehouse.vectors import VectorsTable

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

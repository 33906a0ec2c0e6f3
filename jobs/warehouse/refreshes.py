"""For each model version, the last refresh that reached every user. The next need look only at what came after it."""

import contextlib
import json
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from longhist.jobs import storage
from longhist.model.inputs.history import to_micros


@dataclass(frozen=True)
class FinishedRefresh:
    cutoff: int
    timelines_version: int
    full: bool  # so that it left nobody waiting
    started_at: int
    batches: list[str]  # that had been merged
    settings: str  # those that decide what a history is


class Refreshes:
    """These files only save work: without one, a refresh reads every timeline."""

    def __init__(self, warehouse: str) -> None:
        self._uri = f"{warehouse}/vectors/_refreshed"

    def last(self, model_version: str) -> FinishedRefresh | None:
        file, voided = f"{self._uri}/{model_version}.json", f"{self._uri}/{model_version}.void"
        if not storage.exists(file):
            return None
        refresh = FinishedRefresh(**json.loads(storage.read_bytes(file)))
        return None if storage.exists(voided) and refresh.started_at <= int(storage.read_bytes(voided)) else refresh

    def record(self, model_version: str, refresh: FinishedRefresh) -> None:
        """Unless a later one is on record. If two race, either will do."""
        last = self.last(model_version)
        if last is None or last.settings != refresh.settings or _rank(refresh) >= _rank(last):
            storage.write_bytes(f"{self._uri}/{model_version}.json", json.dumps(asdict(refresh)).encode())

    @contextlib.contextmanager
    def voided(self, model_versions: Collection[str]) -> Iterator[None]:
        """For a block that drops vectors or events: no refresh that starts before its end is trusted."""
        self._void(model_versions)  # in case the process dies in the block
        yield
        self._void(model_versions)

    def _void(self, model_versions: Collection[str]) -> None:
        for version in model_versions:
            storage.write_bytes(f"{self._uri}/{version}.void", str(to_micros(datetime.now(UTC))).encode())


def _rank(refresh: FinishedRefresh) -> tuple[int, int, bool]:
    return refresh.cutoff, refresh.timelines_version, refresh.full

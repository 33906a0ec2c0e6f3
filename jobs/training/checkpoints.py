"""A training's folder in the warehouse. It is named for the settings, so the same command finds it again."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from pyarrow import fs

from longhist.jobs import storage
from longhist.jobs.training.extent import Extent
from longhist.jobs.warehouse import Warehouse
from longhist.model.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 60


class CheckpointFolder:
    def __init__(self, warehouse: Warehouse, name: str) -> None:
        self._uri = f"{warehouse.uri}/training/{name}"
        self._warehouse, self._opened_at = warehouse, datetime.now(UTC)
        self._data, self._checkpoint = f"{self._uri}/data.json", f"{self._uri}/checkpoint.safetensors"
        self.curves = f"{self._uri}/tensorboard"

    def can_resume(self) -> bool:
        """Whether there is a recent checkpoint, and the timelines that it was made from."""
        if not (storage.exists(self._data) and storage.exists(self._checkpoint)):
            return False
        files, path = storage.locate(self._checkpoint)
        is_recent = self._opened_at - files.get_file_info(path).mtime < self._warehouse.pins.resumable_for
        return is_recent and self._warehouse.timelines.can_read(self.data()[0])

    def start(self, timelines_version: int, extent: Extent) -> None:
        storage.delete(self._checkpoint)
        data = {"at": self._opened_at, "timelines_version": timelines_version, "extent": asdict(extent)}
        storage.write_bytes(self._data, json.dumps(data, default=datetime.isoformat).encode())

    def data(self) -> tuple[int, Extent]:
        """The version of the timelines that this training reads, and how much of it."""
        data = json.loads(storage.read_bytes(self._data))
        times = {name: datetime.fromisoformat(data["extent"][name]) for name in ("first", "until")}
        return data["timelines_version"], Extent(**data["extent"] | times)

    def finish(self) -> None:
        storage.delete(self._checkpoint)

    @contextlib.contextmanager
    def open(self, *, is_first: bool) -> Iterator[Checkpoint]:
        """Files are written on this machine, and copied to the warehouse with each checkpoint."""
        files, remote = storage.locate(self._uri)
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(remote if storage.is_local(self._uri) else scratch, "checkpoint.safetensors")

            def upload(_: object = None) -> None:
                if not storage.is_local(self._uri):
                    fs.copy_files(scratch, remote, destination_filesystem=files)

            if storage.exists(self._checkpoint):
                log.info("Resuming from %s", self._checkpoint)
                if not file.exists():
                    fs.copy_files(f"{remote}/{file.name}", str(file), source_filesystem=files)
            checkpoint = Checkpoint(file, upload, CHECKPOINT_SECONDS)
            if not is_first:
                yield checkpoint
                return
            since = datetime.fromisoformat(json.loads(storage.read_bytes(self._data))["at"])
            with self._warehouse.pins.hold("train", since, resumable=True):
                yield checkpoint
            upload()

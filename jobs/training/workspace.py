"""A training's folder in the warehouse. It is named for the settings, so the same command finds it again."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from pyarrow import fs
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from longhist.jobs import storage
from longhist.jobs.training.corpus import Extent
from longhist.jobs.warehouse import Warehouse
from longhist.model.manifest import Manifest
from longhist.model.training.checkpoint import Checkpoint, Progress
from longhist.model.training.loop import FINETUNING
from longhist.model.training.recipe import Recipe

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 60


class Workspace:
    def __init__(self, warehouse: Warehouse, name: str) -> None:
        self._uri = f"{warehouse.uri}/training/{name}"
        self._warehouse, self._opened_at = warehouse, datetime.now(UTC)
        self._pins, self._checkpoint = f"{self._uri}/pins.json", f"{self._uri}/checkpoint.safetensors"
        self.logs = f"{self._uri}/tensorboard"

    def can_resume(self) -> bool:
        """Whether there is a recent checkpoint, and the timelines that it was made from."""
        if not (storage.exists(self._pins) and storage.exists(self._checkpoint)):
            return False
        files, path = storage.locate(self._checkpoint)
        is_recent = self._opened_at - files.get_file_info(path).mtime < self._warehouse.pins.resumable_for
        return is_recent and self._warehouse.timelines.can_read(self.pinned()[0])

    def pin(self, timelines_version: int, extent: Extent) -> None:
        storage.delete(self._checkpoint)
        pins = {"at": self._opened_at, "timelines_version": timelines_version, "extent": asdict(extent)}
        storage.write_bytes(self._pins, json.dumps(pins, default=datetime.isoformat).encode())

    def pinned(self) -> tuple[int, Extent]:
        pins = json.loads(storage.read_bytes(self._pins))
        times = {name: datetime.fromisoformat(pins["extent"][name]) for name in ("first", "until")}
        return pins["timelines_version"], Extent(**pins["extent"] | times)

    def finish(self) -> None:
        storage.delete(self._checkpoint)

    @contextlib.contextmanager
    def training(
        self, manifest: Manifest, recipe: Recipe, extent: Extent, *, is_first: bool
    ) -> Iterator[tuple[Checkpoint, Callable[[Progress, dict[str, float]], None]]]:
        """Files are written on this machine, and copied to the warehouse with each checkpoint."""
        files, remote = storage.locate(self._uri)
        with tempfile.TemporaryDirectory() as scratch:
            local = Path(remote if isinstance(files, fs.LocalFileSystem) else scratch)
            file = local / "checkpoint.safetensors"

            def upload(_: object = None) -> None:
                if str(local) == scratch:
                    fs.copy_files(scratch, remote, destination_filesystem=files)

            if storage.exists(self._checkpoint):
                log.info("Resuming from %s", self._checkpoint)
                if not file.exists():
                    fs.copy_files(f"{remote}/{file.name}", str(file), source_filesystem=files)
            checkpoint = Checkpoint(file, upload, CHECKPOINT_SECONDS)
            if not is_first:
                yield checkpoint, lambda *_: None
                return
            since = datetime.fromisoformat(json.loads(storage.read_bytes(self._pins))["at"])
            with (
                self._warehouse.pins.hold("train", since, resumable=True),
                _Display(local / "tensorboard" / manifest.model_version, recipe, extent.tokens) as display,
            ):
                yield checkpoint, display.show
            upload()


class _Display(contextlib.ExitStack):
    """A progress bar or, where there is no terminal, a line at every tenth; and curves for TensorBoard."""

    def __init__(self, folder: Path, recipe: Recipe, tokens: int) -> None:
        super().__init__()
        self._recipe, self._tokens, self._stage, self._tenth = recipe, tokens, "", 0
        self._curves = self.enter_context(SummaryWriter(str(folder)))
        self._bar = self.enter_context(tqdm(unit=" tokens", unit_scale=True, disable=None))

    def show(self, progress: Progress, losses: dict[str, float]) -> None:
        recipe = self._recipe
        total = self._tokens * (recipe.finetune_epochs if progress.stage == FINETUNING else recipe.pretrain_epochs)
        if progress.stage != self._stage:
            self._stage, self._tenth = progress.stage, 0
            self._bar.reset(total)
            self._bar.set_description(progress.stage)
        for name, loss in losses.items():
            self._curves.add_scalar(f"{progress.stage}/{name}", loss, progress.tokens)
        # The retrieval losses are only in the curves: they rise at first, while the frequency estimate settles.
        clicks = ", ".join(f"{name} {loss:.4f}" for name, loss in progress.losses.items() if name.startswith("click"))
        self._bar.set_postfix_str(clicks, refresh=False)
        self._bar.update(progress.tokens - self._bar.n)
        if self._bar.disable and (tenth := 10 * progress.tokens // total) > self._tenth:
            self._tenth = tenth
            log.info("%s: %d%%, losses: %s", progress.stage, min(100, 10 * tenth), clicks)

"""`encode`: timelines to `vectors`, a chunk of users at a time."""

import functools
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from longhist.jobs.config import Config
from longhist.jobs.prefetch import one_ahead
from longhist.jobs.refresh.cutoffs import Run
from longhist.jobs.refresh.triage import Triage, triage
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import FileWriter
from longhist.jobs.warehouse.vectors import as_halves

if TYPE_CHECKING:
    from longhist.model.inference.encoding import BatchEncoder

log = logging.getLogger(__name__)

USERS_AT_ONCE = 2048
PART_SECONDS = 60  # about as much work as a killed shard loses


@dataclass
class EncodeReport:
    encoded: int = 0
    unchanged: int = 0
    waiting: int = 0
    tokens: int = 0

    def count(self, chunk: Triage) -> None:
        self.encoded += len(chunk.due)
        self.unchanged += chunk.unchanged
        self.waiting += chunk.waiting
        self.tokens += int(chunk.tokens.sum())


class Parts:
    """Rows for `vectors`, staged a file at a time so that a rerun picks up where this one stopped."""

    def __init__(self, warehouse: Warehouse, run: Run, version: str) -> None:
        self._vectors, self._folder = warehouse.vectors, warehouse.vectors.folder(version, run.cutoffs[version])
        self._writer, self._opened = FileWriter(self._folder), time.monotonic()

    def add(self, rows: pa.Table, vectors: pa.Array | None = None) -> None:
        self._writer.add(rows.append_column("vector", pa.nulls(len(rows), pa.binary()) if vectors is None else vectors))
        if time.monotonic() - self._opened > PART_SECONDS:
            self.finish()

    def finish(self) -> None:
        self._vectors.stage(self._writer.close())
        self._writer, self._opened = FileWriter(self._folder), time.monotonic()


def encode(
    config: Config,
    warehouse: Warehouse,
    run: Run,
    ranges: slots.Ranges = slots.ALL,
    users: Collection[str] | None = None,
    device: str | None = None,
) -> EncodeReport:
    report = EncodeReport()
    for version in run.cutoffs:
        encoder = functools.cache(functools.partial(_load, warehouse, version, device or config.encode.device))
        encoded, settled = Parts(warehouse, run, version), Parts(warehouse, run, version)
        chunks = triage(config, warehouse, run, warehouse.models.manifest(version), ranges, users)
        with tqdm(desc=version, unit=" tokens", unit_scale=True, disable=None, delay=1) as bar:
            for chunk in one_ahead(chunks):
                settled.add(chunk.settled)
                if len(chunk.due):
                    share = slots.share_below(ranges, chunk.due_rows["slot"][-1].as_py() + 1)
                    bar.total = round((bar.n + chunk.tokens.sum()) / share)
                for start in range(0, len(chunk.due), USERS_AT_ONCE):
                    some = np.arange(start, min(start + USERS_AT_ONCE, len(chunk.due)))
                    vectors = encoder().encode(chunk.due.take(some), bar.update)
                    encoded.add(chunk.due_rows.take(some), as_halves(vectors))
                report.count(chunk)
                if bar.disable and len(chunk.due):
                    log.info("%s: %.0f%% done; %s users encoded", version, 100 * share, f"{report.encoded:,}")
        encoded.finish()
        settled.finish()
    return report


def _load(warehouse: Warehouse, version: str, device: str) -> "BatchEncoder":
    from longhist.model.inference.encoding import BatchEncoder  # a run with nobody to encode is spared torch's start-up

    encoder = BatchEncoder.load(warehouse.models.folder(version), device=device)
    log.info("Encoding with %s, in %s", version, encoder.runner.precision)
    return encoder

"""`encode`: timelines to `vectors`, a chunk of users at a time."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from longhist.jobs.config import Config
from longhist.jobs.cpus import cpu_count
from longhist.jobs.refresh.cutoffs import Run
from longhist.jobs.refresh.screening import record_finished, screen_for
from longhist.jobs.refresh.triage import Triage, triage
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.parquet import FileWriter
from longhist.jobs.warehouse.vectors import as_halves
from longhist.model.inputs.history import Timelines
from longhist.model.workers import in_parallel, one_ahead

if TYPE_CHECKING:
    from longhist.model.inference.encoding import BatchEncoder
    from longhist.model.inference.runner import ComingVectors

log = logging.getLogger(__name__)

USERS_AT_ONCE = 2048
MAX_RESOLVERS = 3
PART_SECONDS = 60  # about as much work as a killed shard loses


@dataclass
class EncodeReport:
    encoded: int = 0
    unchanged: int = 0
    waiting: int = 0
    tokens: int = 0

    def count(self, chunk: Triage) -> None:
        self.encoded += len(chunk.due_rows)
        self.unchanged += chunk.unchanged
        self.waiting += chunk.waiting
        self.tokens += int(chunk.tokens.sum())


@dataclass(frozen=True)
class Due:
    rows: pa.Table  # for `vectors`
    histories: Timelines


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


class Encoders:
    """Each version's weights are loaded when it first has a user to encode, and only one's are held."""

    def __init__(self, config: Config, warehouse: Warehouse, device: str | None) -> None:
        self._models, self._device = warehouse.models, device or config.encode.device
        self._loaded: dict[str, BatchEncoder] = {}

    def of(self, version: str) -> "BatchEncoder":
        if version not in self._loaded:
            from longhist.model.inference.encoding import BatchEncoder  # torch is slow to import

            self._loaded.clear()
            self._loaded[version] = BatchEncoder.load(self._models.folder(version), device=self._device)
            log.info("Encoding with %s, in %s", version, self._loaded[version].runner.precision)
        return self._loaded[version]


def encode(
    config: Config, warehouse: Warehouse, run: Run, ranges: slots.Ranges = slots.ALL, device: str | None = None
) -> EncodeReport:
    """Everyone in `ranges`. Where the last refresh is on record, it reads only the users who may be due."""
    report, encoders = EncodeReport(), Encoders(config, warehouse, device)
    for version in run.cutoffs:
        to_read = ranges
        if screen := screen_for(config, warehouse, run, version):
            screened = screen(ranges)
            report.unchanged += screened.unchanged
            report.waiting += screened.waiting
            to_read = slots.only(screened.to_read)
        chunks = triage(config, warehouse, run, version, to_read, workers=_resolvers())
        _encode_version(warehouse, run, version, chunks, to_read, encoders, report)
    if np.array_equal(ranges, slots.ALL):
        record_finished(config, warehouse, run)
    return report


def encode_listed(
    config: Config,
    warehouse: Warehouse,
    run: Run,
    ranges: slots.Ranges,
    encoders: Encoders,
    users: Collection[str] | None = None,
) -> EncodeReport:
    """For when it is known who may be due: it reads every timeline in `ranges`, or those of `users` there."""
    report = EncodeReport()
    for version in run.cutoffs:
        chunks = triage(config, warehouse, run, version, ranges, users, _resolvers())
        _encode_version(warehouse, run, version, chunks, ranges, encoders, report)
    return report


def _resolvers() -> int:
    """Threads that resolve timelines, beside the reader. Each holds a chunk, so a small machine has none."""
    return min(cpu_count() // 4, MAX_RESOLVERS)


def _encode_version(
    warehouse: Warehouse,
    run: Run,
    version: str,
    chunks: Iterator[Triage],
    ranges: slots.Ranges,
    encoders: Encoders,
    report: EncodeReport,
) -> None:
    encoded, settled = Parts(warehouse, run, version), Parts(warehouse, run, version)
    bar, tokens_before = tqdm(desc=version, unit=" tokens", unit_scale=True, disable=None, delay=1), report.tokens

    def settle(chunk: Triage) -> list[Due]:
        """Deals with the users who need no encoding, and returns the others in parts."""
        settled.add(chunk.settled)
        report.count(chunk)
        if not (count := len(chunk.due_rows)):
            return []
        share = slots.share_below(ranges, chunk.due_rows["slot"][-1].as_py() + 1)
        bar.total = round((report.tokens - tokens_before) / share)
        parts = np.split(np.arange(count), range(USERS_AT_ONCE, count, USERS_AT_ONCE))
        return [Due(chunk.due_rows.take(users), chunk.due.take(users)) for users in parts]

    def store(part: tuple[pa.Table, "ComingVectors"]) -> pa.Table:
        rows, vectors = part
        encoded.add(rows, as_halves(vectors.result()))
        return rows

    # Other threads read and write, so that this one only runs the model.
    due, users = chain.from_iterable(one_ahead(map(settle, chunks))), 0
    with bar:
        for rows in in_parallel(store, _with_vectors(due, partial(encoders.of, version), bar.update), workers=1):
            users += len(rows)
            if bar.disable:
                share = slots.share_below(ranges, rows["slot"][-1].as_py() + 1)
                log.info("%s: %.0f%% done; %s users encoded", version, 100 * share, f"{users:,}")
    encoded.finish()
    settled.finish()


def _with_vectors(
    due: Iterator[Due], load: Callable[[], "BatchEncoder"], on_tokens: Callable[[int], object]
) -> Iterator[tuple[pa.Table, "ComingVectors"]]:
    """Each part's rows and vectors. The encoder draws parts ahead, and is loaded only if there is one."""
    waiting = deque[pa.Table]()

    def histories() -> Iterator[Timelines]:
        for part in chain([first.pop()], due):
            waiting.append(part.rows)
            yield part.histories

    if first := list(islice(due, 1)):
        for vectors in load().encode_each(histories(), on_tokens):
            yield waiting.popleft(), vectors

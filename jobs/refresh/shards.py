"""`encode --shard`: which users a shard has, with a plan or without one."""

import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import Self

import numpy as np

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.packing import pack
from longhist.jobs.refresh.cutoffs import Run
from longhist.jobs.refresh.encode import EncodeReport, Encoders, encode, encode_listed
from longhist.jobs.refresh.screening import record_finished
from longhist.jobs.refresh.triage import histories_at
from longhist.jobs.warehouse import Warehouse, slots
from longhist.model.inputs.history import NEVER, Ints, from_micros

# Above this many rows, tokens are not counted: so many users spread evenly enough over equal ranges of a hash.
COUNTED_ROWS = 20_000_000
BIN_BITS = 12
PIECES_PER_SHARD = 32


@dataclass(frozen=True)
class ShardPlan:
    """What `plan` leaves for its shards. Beside it lie the slots that are due, and a marker for each finished shard."""

    run: Run
    shards: list[slots.Ranges]
    covers_everyone: bool = True
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def load(cls, warehouse: Warehouse, name: str) -> Self:
        file = f"{warehouse.uri}/plans/{name}.json"
        if not re.fullmatch(r"\w+", name) or not storage.exists(file):
            raise UsageError(f'There is no plan "{name}", or upkeep has removed it. Run `longhist plan` again.')
        saved = json.loads(storage.read_bytes(file))
        return cls(**saved | {"run": Run(**saved["run"]), "name": name})

    @property
    def with_work(self) -> list[int]:
        return [index for index, ranges in enumerate(self.shards) if len(ranges)]

    def save(self, warehouse: Warehouse, due_slots: Ints | None) -> None:
        storage.write_bytes(self._file(warehouse, "json"), json.dumps(asdict(self)).encode())
        if due_slots is not None:
            storage.write_bytes(self._file(warehouse, "slots"), due_slots.astype("<u4").tobytes())

    def encode(self, config: Config, warehouse: Warehouse, index: int, count: int, device: str | None) -> EncodeReport:
        if count != len(self.shards):
            raise UsageError(f"Plan {self.name} has {len(self.shards)} shards, not {count}.")
        ranges, slots_file = self.shards[index], self._file(warehouse, "slots")
        with warehouse.pins.hold("encode", since=from_micros(self.run.started_at)):
            if storage.exists(slots_file):
                due = np.frombuffer(storage.read_bytes(slots_file), "<u4").astype(np.int64)
                mine = slots.only(due[slots.overlap(ranges, due, due)])
                report = encode_listed(config, warehouse, self.run, mine, Encoders(config, warehouse, device))
            else:
                report = encode(config, warehouse, self.run, ranges, device=device)
            storage.write_bytes(self._file(warehouse, f"{index}.done"), b"")
            self.record_if_finished(config, warehouse)
        return report

    def record_if_finished(self, config: Config, warehouse: Warehouse) -> None:
        markers = [self._file(warehouse, f"{index}.done") for index in self.with_work]
        if self.covers_everyone and storage.all_exist(markers):
            record_finished(config, warehouse, self.run)

    def _file(self, warehouse: Warehouse, suffix: str) -> str:
        return f"{warehouse.uri}/plans/{self.name}.{suffix}"


def remove_plans(warehouse: Warehouse, before: datetime) -> None:
    for info in storage.listing(f"{warehouse.uri}/plans"):
        if info.is_file and info.mtime < before:
            storage.delete(f"{warehouse.uri}/plans/{info.base_name}")


def unplanned_shard(warehouse: Warehouse, run: Run, index: int, count: int, fixed_cutoff: bool) -> slots.Ranges:
    """Shards that start apart must agree, so this looks neither at what is encoded already nor at the clock."""
    if count == 1 or (pinned := warehouse.timelines.pin(run.timelines_version)).rows > COUNTED_ROWS:
        return slots.split(count)[index]
    version = min(run.cutoffs)
    manifest, cutoff = warehouse.models.manifest(version), run.cutoffs[version] if fixed_cutoff else NEVER
    histories = (histories_at(timelines, cutoff, manifest) for timelines in pinned.scan())
    weights = ((slots.of(each.users.to_pylist()), each.total(each.tokens(manifest.surfaces))) for each in histories)
    shards = deal(weights, count)
    return (shards if any(map(len, shards)) else slots.split(count))[index]


def deal(weights: Iterable[tuple[Ints, Ints]], count: int) -> list[slots.Ranges]:
    """Given slots and their weights, cut all slots into pieces of about equal weight, and pack those into shards."""
    bins = np.zeros(slots.SLOTS >> BIN_BITS, np.int64)
    for slot, weight in weights:
        np.add.at(bins, slot >> BIN_BITS, weight)
    below = np.r_[0, np.cumsum(bins)]
    if not below[-1]:
        return [[] for _ in range(count)]
    inner = np.searchsorted(below, np.linspace(0, below[-1], count * PIECES_PER_SHARD + 1)[1:-1])
    edges = [0, *np.unique(inner[below[inner] < below[-1]]).tolist(), len(bins)]
    pieces = [(start << BIN_BITS, end << BIN_BITS) for start, end in pairwise(edges)]
    return [sorted(pieces[piece] for piece in shard) for shard in pack(np.diff(below[edges]).tolist(), count)]

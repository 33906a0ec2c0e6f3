"""`plan`: pin a run for its shards, and deal them equal numbers of tokens."""

import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.packing import pack
from longhist.jobs.refresh.cutoffs import Run
from longhist.jobs.refresh.encode import EncodeReport, Parts
from longhist.jobs.refresh.triage import histories_at, triage
from longhist.jobs.warehouse import Warehouse, slots
from longhist.model.inputs.history import NEVER, Ints, from_micros

# Above this many rows nobody is counted: equal ranges of a hash then hold equal work, by the law of large numbers.
COUNTED_ROWS = 20_000_000
BIN_BITS = 12
PIECES_PER_SHARD = 32


@dataclass(frozen=True)
class PlanReport:
    plan: str
    cutoff: datetime
    shards: list[str]  # those with work
    due: int | None  # users to encode; None where they were not counted
    unchanged: int | None
    tokens: int | None


def plan(config: Config, warehouse: Warehouse, run: Run) -> PlanReport:
    shards, counts = slots.split(config.encode.shards), None
    if warehouse.timelines.pin(run.timelines_version).rows <= COUNTED_ROWS:
        counts = EncodeReport()
        shards = _deal(_due_tokens(config, warehouse, run, counts), config.encode.shards)
    name = uuid.uuid4().hex
    storage.write_bytes(_file(warehouse, name), json.dumps({"run": asdict(run), "shards": shards}).encode())
    return PlanReport(
        name,
        from_micros(min(run.cutoffs.values())),
        [f"{index}/{len(shards)}" for index, ranges in enumerate(shards) if ranges],
        *((counts.encoded, counts.unchanged, counts.tokens) if counts else (None, None, None)),
    )


def planned_shard(warehouse: Warehouse, name: str, index: int, count: int) -> tuple[Run, slots.Ranges]:
    if not re.fullmatch(r"\w+", name) or not storage.exists(_file(warehouse, name)):
        raise UsageError(f'There is no plan "{name}", or upkeep has removed it. Run `longhist plan` again.')
    saved = json.loads(storage.read_bytes(_file(warehouse, name)))
    if count != len(saved["shards"]):
        raise UsageError(f"Plan {name} has {len(saved['shards'])} shards, not {count}.")
    return Run(**saved["run"]), [(start, end) for start, end in saved["shards"][index]]


def unplanned_shard(warehouse: Warehouse, run: Run, index: int, count: int, fixed_cutoff: bool) -> slots.Ranges:
    """Shards that start apart must agree, so this looks neither at what is encoded already nor at the clock."""
    pinned = warehouse.timelines.pin(run.timelines_version)
    if count == 1 or pinned.rows > COUNTED_ROWS:
        return slots.split(count)[index]
    version = min(run.cutoffs)
    manifest, cutoff = warehouse.models.manifest(version), run.cutoffs[version] if fixed_cutoff else NEVER
    histories = (histories_at(timelines, cutoff, manifest) for timelines in pinned.scan())
    weights = ((slots.of(each.users.to_pylist()), each.total(each.tokens(manifest.surfaces))) for each in histories)
    shards = _deal(weights, count)
    return (shards if any(shards) else slots.split(count))[index]


def remove_plans(warehouse: Warehouse, before: datetime) -> None:
    for info in storage.listing(f"{warehouse.uri}/plans"):
        if info.mtime.astimezone(UTC) < before:
            storage.delete(f"{warehouse.uri}/plans/{info.base_name}")


def _due_tokens(config: Config, warehouse: Warehouse, run: Run, counts: EncodeReport) -> Iterable[tuple[Ints, Ints]]:
    """On the way it settles those who need no encoding, so that a shard without work need not start."""
    for version in run.cutoffs:
        settled = Parts(warehouse, run, version)
        for chunk in triage(config, warehouse, run, warehouse.models.manifest(version)):
            settled.add(chunk.settled)
            counts.count(chunk)
            yield np.asarray(chunk.due_rows["slot"]), chunk.tokens
        settled.finish()


def _deal(weights: Iterable[tuple[Ints, Ints]], count: int) -> list[slots.Ranges]:
    """Cut the slots into pieces of about equal weight, and give each, heaviest first, to the lightest shard."""
    bins = np.zeros(slots.SLOTS >> BIN_BITS, np.int64)
    for slot, tokens in weights:
        np.add.at(bins, slot >> BIN_BITS, tokens)
    below = np.r_[0, np.cumsum(bins)]
    if not below[-1]:
        return [[] for _ in range(count)]
    inner = np.searchsorted(below, np.linspace(0, below[-1], count * PIECES_PER_SHARD + 1)[1:-1])
    edges = [0, *np.unique(inner[below[inner] < below[-1]]).tolist(), len(bins)]
    pieces = [(start << BIN_BITS, end << BIN_BITS) for start, end in pairwise(edges)]
    return [sorted(pieces[piece] for piece in shard) for shard in pack(np.diff(below[edges]).tolist(), count)]


def _file(warehouse: Warehouse, name: str) -> str:
    return f"{warehouse.uri}/plans/{name}.json"

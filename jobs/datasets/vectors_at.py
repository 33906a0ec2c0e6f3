"""`vectors --at`: the vectors that a model version would have served to given users at given times."""

import tempfile
from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tqdm import tqdm

from longhist.jobs.config import Config
from longhist.jobs.datasets.files import open_table, write_parquet
from longhist.jobs.datasets.vectors import VectorsReport, as_lists
from longhist.jobs.errors import UsageError
from longhist.jobs.refresh.triage import fingerprints
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.vectors import VECTOR_CHUNK_ROWS
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inputs.history import TIME, Ints, Timelines, micros_of
from longhist.model.inputs.views import pack

SCHEMA = pa.schema({"user": pa.string(), "timestamp": TIME, "cutoff": TIME, "vector": pa.list_(pa.float32())})
EVENTS_AT_ONCE = 500_000
MICROSECOND = timedelta(microseconds=1)


def vectors_at(
    config: Config, warehouse: Warehouse, version: str, at: str, out: str, device: str | None = None
) -> VectorsReport:
    """A row for each row of `at`, in its order. The warehouse keeps no old vectors, so they are encoded again."""
    manifest, asked = warehouse.models.manifest(version), _read_requests(at)
    cutoffs = micros_of(asked["timestamp"]) - manifest.lag // MICROSECOND
    encoder = BatchEncoder.load(warehouse.models.folder(version), device=device or config.encode.device)
    found = np.zeros(len(asked), bool)
    # Users are scanned in another order than the file's, so vectors wait on disk.
    with tempfile.TemporaryFile() as scratch, tqdm(total=len(asked), unit=" rows", disable=None) as bar:
        vectors = np.memmap(scratch, np.float16, "w+", shape=(max(len(asked), 1), manifest.width))
        for rows, histories in _histories(warehouse, asked["user"], cutoffs):
            histories = histories.newest(manifest.surfaces, manifest.max_tokens)
            served = histories.lengths > 0
            if window := config.redis.active_within:
                served &= histories.total(histories.times >= cutoffs[rows][histories.owner] - window // MICROSECOND) > 0
            if served.any():
                vectors[rows[served]] = _encode_distinct(encoder, histories.take(np.flatnonzero(served)))
                found[rows[served]] = True
            bar.update(len(rows))

        table = asked.append_column("cutoff", pa.array(cutoffs, TIME))
        parts = (slice(start, start + VECTOR_CHUNK_ROWS) for start in range(0, len(table), VECTOR_CHUNK_ROWS))
        chunks = (table[part].append_column("vector", as_lists(vectors[part], found[part])) for part in parts)
        return VectorsReport(version, write_parquet(out, SCHEMA, chunks), int((~found).sum()), out)


def _read_requests(uri: str) -> pa.Table:
    try:
        table = open_table(uri, ["user"])
        if missing := [name for name in ("user", "timestamp") if name not in table.schema.names]:
            raise UsageError(f"--at: {uri} has no column {' or '.join(missing)}.")
        asked = table.to_table(["user", "timestamp"])
        if len(asked) and not pa.types.is_temporal(asked["timestamp"].type):
            asked = asked.set_column(1, "timestamp", asked["timestamp"].cast(pa.string()))  # a number has no unit
        asked = asked.cast(pa.schema({"user": pa.string(), "timestamp": TIME}), safe=False)
    except FileNotFoundError:
        raise UsageError(f"--at: {uri} does not exist.") from None
    except pa.ArrowException as error:
        raise UsageError(f"--at: {uri} must be Parquet or CSV, with times in its timestamp column: {error}") from None
    valid = pc.and_kleene(pc.match_substring_regex(asked["user"], "^(puid|uniq):."), asked["timestamp"].is_valid())
    if len(bad := np.flatnonzero(~np.asarray(pc.fill_null(valid, False)))):
        raise UsageError(
            f"--at: row {bad[0] + 1:,} of {uri} needs a timestamp, and a user such as puid:42 or uniq:abc."
        )
    return asked


def _histories(warehouse: Warehouse, users: pa.ChunkedArray, cutoffs: Ints) -> Iterator[tuple[Ints, Timelines]]:
    """Batches of indices into `users`, each with that user's history at that cutoff. Unknown users are left out."""
    distinct = users.combine_chunks().dictionary_encode()
    slot = slots.of(distinct.dictionary.to_pylist())[np.asarray(distinct.indices)]
    order = np.lexsort([cutoffs, slot])
    ordered_slots = slot[order]
    for chunk in warehouse.timelines.pin().scan(slots.only(slot), large="whole") if len(users) else ():
        first, last = slots.of([chunk.users[0].as_py(), chunk.users[-1].as_py()])
        rows = order[np.searchsorted(ordered_slots, first) : np.searchsorted(ordered_slots, last, "right")]
        owner = np.asarray(pc.fill_null(pc.index_in(users.take(rows), chunk.users), -1), np.int64)
        rows, owner = rows[owner >= 0], owner[owner >= 0]
        for start, stop in pairwise(pack(chunk.lengths[owner], EVENTS_AT_ONCE)):
            yield rows[start:stop], chunk.take(owner[start:stop]).before(cutoffs[rows[start:stop]])


def _encode_distinct(encoder: BatchEncoder, histories: Timelines) -> NDArray[np.float32]:
    """A user's rows often share a history, as the impressions of one visit do."""
    identity = np.stack([slots.of(histories.users.to_pylist()), fingerprints(histories)], axis=1)
    _, first, same = np.unique(identity, axis=0, return_index=True, return_inverse=True)
    return encoder.encode(histories.take(first))[same]

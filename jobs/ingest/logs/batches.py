"""Rows in tables of about the same size in bytes, however wide the rows are."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

BATCH_BYTES = 16 << 20


def evenly_sized(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Small batches are joined, since each costs many calls, and large ones are cut."""
    held, held_bytes = list[pa.RecordBatch](), 0
    for piece, size in (each for batch in filter(len, batches) for each in _pieces(batch)):
        if held and held_bytes + size > BATCH_BYTES:
            yield pa.Table.from_batches(held)
            held, held_bytes = [], 0
        held.append(piece)
        held_bytes += size
    if held:
        yield pa.Table.from_batches(held)


def _pieces(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Each with its bytes, which are within the limit unless it is one row."""
    if (size := batch.nbytes) <= BATCH_BYTES or len(batch) == 1:
        yield batch, size
    else:
        yield from _pieces(batch[: len(batch) // 2])
        yield from _pieces(batch[len(batch) // 2 :])

"""The bytes that Redis holds for one user and model version. docs/redis.md is the specification.

The checks are SHA-1 because that is the one hash that a script inside Redis can compute.
"""

import struct
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from hashlib import sha1
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhist.featurestore.errors import DamagedRecordError, NewerFormatError

FORMAT = 1
MAGIC = b"LH"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
HALF = np.dtype("<f2")
with np.errstate(invalid="ignore"):
    # Every fp16 value as fp32: looking one up takes half the time of numpy's conversion.
    WIDENED = np.arange(2**16, dtype="<u2").view(HALF).astype(np.float32)
FIELDS = np.dtype(
    [
        *[("magic", "S2"), ("format", "u1"), ("kind", "u1"), ("width", "<u4")],
        *[("cutoff", "<i8"), ("timelines_version", "<i8"), ("last_event_at", "<i8"), ("fingerprint", "<u8")],
    ]
)
HEADER = struct.Struct("<2sBBIqqqQ4s4s")  # the fields, their check, and the vector's check


class Kind(IntEnum):
    VECTOR = 0
    EMPTY = 1
    ERASED = 2


@dataclass(frozen=True, eq=False)
class Record:
    """All that Redis holds for a user. A tombstone has no `last_event_at` and no `vector`."""

    kind: Kind
    cutoff: datetime
    timelines_version: int
    last_event_at: datetime | None
    fingerprint: int
    vector: NDArray[np.float32] | None

    @classmethod
    def from_bytes(cls, record: bytes, key: str) -> Self:
        kind, cutoff, timelines_version, last_event_at, fingerprint, halves = unpack(record, key)
        if kind != Kind.VECTOR:
            return cls(Kind(kind), to_time(cutoff), timelines_version, None, fingerprint, None)
        return cls(Kind.VECTOR, to_time(cutoff), timelines_version, to_time(last_event_at), fingerprint, widen(halves))


def to_time(micros: int) -> datetime:
    return EPOCH + timedelta(0, 0, micros)


def widen(halves: bytes) -> NDArray[np.float32]:
    return WIDENED.take(np.frombuffer(halves, "<u2"), mode="wrap")


def fields_of(count: int, kind: Kind, **columns: ArrayLike) -> NDArray[np.void]:
    """The header fields of `count` records, from an integer or an array of them for each column."""
    fields = np.zeros(count, FIELDS)
    fields["magic"], fields["format"], fields["kind"] = MAGIC, FORMAT, kind
    for name, column in columns.items():
        values = np.asarray(column)
        if count and (values.dtype.kind not in "iu" or values.shape not in [(), (count,)]):
            raise ValueError(f"{name} must be one integer or {count} of them, not {values.dtype} {values.shape}.")
        fields[name] = values
    return fields


def pack(fields: NDArray[np.void], halves: NDArray[np.float16] | None, rows: NDArray[np.intp]) -> list[bytes]:
    """The records of some rows; or, with no `halves`, only the part that a renewal replaces."""
    packed, size = fields[rows].tobytes(), FIELDS.itemsize
    heads = [packed[at : at + size] for at in range(0, len(packed), size)]
    if halves is None:
        return [head + _check(head) for head in heads]
    content, size = halves.view(np.uint8).reshape(-1).data, halves.shape[1] * HALF.itemsize
    vectors = [content[at : at + size] for at in (rows * size).tolist()]  # not copies
    return [b"".join((head, _check(head), _check(v), v)) for head, v in zip(heads, vectors, strict=True)]


def unpack(record: bytes, key: str) -> tuple[int, int, int, int, int, bytes]:
    """Kind, cutoff, timelines version, time of the last event, fingerprint and fp16 vector of a sound record."""
    if len(record) >= HEADER.size:
        _, format_, kind, _, cutoff, timelines, last_event_at, fingerprint, check, vector_check = HEADER.unpack_from(
            record
        )
        if _check(record[: FIELDS.itemsize]) == check:
            if format_ > FORMAT:
                raise newer_format(key, format_)
            if _check(halves := record[HEADER.size :]) == vector_check:
                return kind, cutoff, timelines, last_event_at, fingerprint, halves
    raise DamagedRecordError(f"The record at {key} is damaged. `longhist publish` overwrites it.")


def newer_format(key: str, found: object) -> NewerFormatError:
    return NewerFormatError(f"{key} is in format {found}, and this release reads format {FORMAT}. Upgrade longhist.")


def _check(data: bytes | memoryview) -> bytes:
    return sha1(data, usedforsecurity=False).digest()[:4]

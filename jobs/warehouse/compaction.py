"""How many files rows are written to, and which files are merged.

A scan reads side by side all the files that overlap at a slot. Files of about the same size form a tier, and a tier is
merged once enough of its files overlap. So overlaps grow with the logarithm of the data, and so do a row's rewrites.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.parquet import DataFile, scan, size_of
from longhist.jobs.warehouse.table import Table

SMALL_FILE_BYTES = 1 << 20  # all files below this are one tier
TIER_RATIO = 4
MAX_OVERLAP = 8  # within a tier, between two upkeeps

# An erasure rewrites whole files, so they are small, as long as that leaves the table a modest number of them.
MIN_BUCKET_BYTES, MAX_BUCKET_BYTES = 4 << 20, 256 << 20
USUAL_BUCKETS = 256

Bucket = tuple[list[DataFile], slots.Ranges]
"""One task, and one file of its output: a range of slots, and the files that have rows in it."""


def bucket_count(size: int) -> int:
    """A power of two, so that the buckets of smaller and larger writes share their edges."""
    bucket_bytes = min(max(size // USUAL_BUCKETS, MIN_BUCKET_BYTES), MAX_BUCKET_BYTES)
    return 1 << (max(size - 1, 0) // bucket_bytes).bit_length()


def buckets(files: Sequence[DataFile], count: int | None = None) -> list[Bucket]:
    """Those that have rows, of `count` buckets or of as many as the files' size calls for."""
    count = count or bucket_count(size_of(files))
    inside = defaultdict(list)
    for file in files:
        for bucket in range(file.first_slot * count // slots.SLOTS, file.last_slot * count // slots.SLOTS + 1):
            inside[bucket].append(file)
    return [(inside[bucket], ranges) for bucket, ranges in enumerate(slots.split(count)) if bucket in inside]


def crowded_tiers(files: Sequence[DataFile], overlap: int, count: int | None = None) -> list[list[DataFile]]:
    """The tiers in which `overlap` files share a slot, or that have `overlap` times the `count` of files they need."""
    tiers = defaultdict(list)
    for file in files:
        tiers[_tier(file)].append(file)
    return [
        tier
        for tier in tiers.values()
        if _most_at_one_slot(tier) >= overlap or len(tier) >= overlap * (count or bucket_count(size_of(tier)))
    ]


def join(table: Table, files: Sequence[DataFile], schema: pa.Schema) -> list[DataFile]:
    """Some files of a ledger or of the erasures, as one. A ledger has no slots, and keeps each batch together."""
    folder = table.folder(files[0].partition, schema)
    if "slot" in schema.names:
        return folder.write(rows.sort_by("slot") for (rows,) in scan((files, schema)))
    return folder.write(rows for file in files for rows in file.row_groups(schema.names))


def join_crowded(table: Table, partition: str, schema: pa.Schema) -> None:
    for tier in crowded_tiers(table.snapshot().of(partition), MAX_OVERLAP, count=1):
        table.replace(tier, join(table, tier, schema))  # if it loses, another job has joined them


def _tier(file: DataFile) -> int:
    """By the size that the file would have if it covered every slot, which the buckets of one write have in common."""
    if file.size < SMALL_FILE_BYTES:
        return -1
    whole_size = file.size * slots.SLOTS / (file.last_slot - file.first_slot + 1)
    return int(math.log(whole_size / SMALL_FILE_BYTES, TIER_RATIO))


def _most_at_one_slot(files: Sequence[DataFile]) -> int:
    first, last = np.sort([(file.first_slot, file.last_slot) for file in files], axis=0).T
    return int((np.arange(1, len(files) + 1) - np.searchsorted(last, first)).max())

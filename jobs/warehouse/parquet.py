"""Parquet files that are sorted by slot: writing them, and reading many side by side in bounded memory."""

import contextlib
import heapq
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from longhist.jobs.errors import JobError
from longhist.jobs.storage import locate
from longhist.jobs.warehouse import slots

CHUNK_ROWS = 1 << 17
ROW_GROUP_ROWS = 1 << 15
ROW_GROUP_BYTES = 16 << 20
REPETITIVE = ["user", "surface", "page", "device", "position", "delivery", "item_id", "text", "file", "reason", "state"]


@dataclass(frozen=True)
class DataFile:
    table: str
    path: str  # within the table
    size: int
    rows: int
    first_slot: int
    last_slot: int

    @property
    def uri(self) -> str:
        return f"{self.table}/{self.path}"

    @property
    def partition(self) -> str:
        return self.path.partition("/")[0].partition("=")[2]

    @property
    def label(self) -> str:
        return self.path.partition("/")[2].partition("-")[0]

    @contextlib.contextmanager
    def open(self) -> Iterator[pq.ParquetFile]:
        files, path = locate(self.uri)
        try:
            with files.open_input_file(path) as stream:
                yield pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
        except FileNotFoundError:
            raise JobError(f"{self.uri} is gone. If upkeep removed it while this job ran, run the job again.") from None
        except pa.ArrowInvalid as error:
            raise JobError(f"{self.uri} is damaged ({error}). Restore it from a copy.") from None

    def read(self, columns: Sequence[str]) -> pa.Table:
        with self.open() as source:
            return source.read(columns)


@dataclass(frozen=True)
class Folder:
    """Where one partition's files go. They are no part of the table until they are committed."""

    table: str
    partition: str  # as in "kind=event"
    schema: pa.Schema
    label: str = "part"

    def write(self, chunks: Iterable[pa.Table]) -> list[DataFile]:
        """One file of `chunks`, which come in order of slot; or no file, if they have no rows."""
        writer = FileWriter(self)
        for chunk in chunks:
            writer.add(chunk)
        return writer.close()


class FileWriter:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = f"{folder.partition}/{folder.label}-{uuid.uuid4().hex}.parquet"
        self._writer: pq.ParquetWriter | None = None
        self._held: list[pa.Table] = []
        self._rows, self._first, self._last = 0, slots.SLOTS - 1, 0

    def add(self, rows: pa.Table) -> None:
        if not len(rows):
            return
        if "slot" in self._folder.schema.names:
            self._first = min(self._first, rows["slot"][0].as_py())
            self._last = max(self._last, rows["slot"][-1].as_py())
        self._rows += len(rows)
        self._held.append(rows.select(self._folder.schema.names).cast(self._folder.schema))
        if sum(map(len, self._held)) >= ROW_GROUP_ROWS or sum(held.nbytes for held in self._held) >= ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> list[DataFile]:
        self._flush()
        if self._writer is None:
            return []
        self._writer.close()
        files, path = locate(f"{self._folder.table}/{self._path}")
        span = sorted([self._first, self._last])  # all slots, for a file that has none
        return [DataFile(self._folder.table, self._path, files.get_file_info(path).size, self._rows, *span)]

    def _flush(self) -> None:
        if not self._held:
            return
        rows, self._held = pa.concat_tables(self._held), []
        if self._writer is None:
            files, path = locate(f"{self._folder.table}/{self._path}")
            files.create_dir(path.rpartition("/")[0])
            self._writer = pq.ParquetWriter(
                path,
                rows.schema,
                filesystem=files,
                compression={name: "none" if name == "vector" else "zstd" for name in _leaves(rows.schema)},
                use_dictionary=REPETITIVE,
                write_statistics=["slot", "timestamp"],
                write_page_checksum=True,
            )
        groups = max(1, len(rows) // ROW_GROUP_ROWS, rows.nbytes // ROW_GROUP_BYTES)
        self._writer.write_table(rows, row_group_size=-(-len(rows) // groups))


def read_all(files: Iterable[DataFile], schema: pa.Schema) -> pa.Table:
    """For the small partitions: ledgers, erasures, rollouts."""
    return pa.concat_tables([schema.empty_table(), *(file.read(schema.names) for file in files)])


def rewrite(file: DataFile, change: Callable[[pa.Table], pa.Table]) -> list[DataFile]:
    """A changed copy of `file`, beside it."""
    with file.open() as source:
        folder = Folder(file.table, file.path.partition("/")[0], source.schema_arrow, file.label)
        return folder.write(change(source.read_row_group(group)) for group in range(source.num_row_groups))


def scan(
    *sides: tuple[Sequence[DataFile], pa.Schema], ranges: slots.Ranges = slots.ALL, chunk_rows: int = CHUNK_ROWS
) -> Iterator[list[pa.Table]]:
    """Chunks of whole slots in rising order, with one table for each side. Within a chunk, rows are in no order."""
    runs = [(side, file) for side, (files, _) in enumerate(sides) for file in within(files, ranges)]
    depth = sum(file.last_slot - file.first_slot + 1 for _, file in runs) / slots.SLOTS
    batch_rows = int(np.clip(chunk_rows / max(depth, 4), 512, ROW_GROUP_ROWS))
    # Each file has given all its rows below its frontier, so all rows below the lowest frontier are here.
    frontiers = [
        (file.first_slot, number, side, _batches(file, sides[side][1], ranges, batch_rows))
        for number, (side, file) in enumerate(runs)
    ]
    heapq.heapify(frontiers)
    held: list[tuple[int, pa.RecordBatch]] = []
    fresh = 0
    while frontiers:
        _, number, side, batches = heapq.heappop(frontiers)
        if (batch := next(batches, None)) is not None:
            held.append((side, batch))
            fresh += len(batch)
            heapq.heappush(frontiers, (batch["slot"][-1].as_py(), number, side, batches))
        if fresh >= chunk_rows or not frontiers:
            bound = frontiers[0][0] if frontiers else slots.SLOTS
            cuts = [(side, batch, int(np.searchsorted(batch["slot"], bound))) for side, batch in held]
            held, fresh = [(side, batch[cut:]) for side, batch, cut in cuts if cut < len(batch)], 0
            if any(cut for _, _, cut in cuts):
                yield [
                    pa.Table.from_batches([batch[:cut] for owner, batch, cut in cuts if owner == side and cut], schema)
                    for side, (_, schema) in enumerate(sides)
                ]


def within(files: Sequence[DataFile], ranges: slots.Ranges) -> list[DataFile]:
    first, last = np.array([(file.first_slot, file.last_slot) for file in files], np.int64).reshape(-1, 2).T
    return [file for file, wanted in zip(files, slots.overlap(ranges, first, last), strict=True) if wanted]


def _batches(file: DataFile, schema: pa.Schema, ranges: slots.Ranges, rows: int) -> Iterator[pa.RecordBatch]:
    with file.open() as source:
        # The slot is every file's first column.
        spans = [source.metadata.row_group(group).column(0).statistics for group in range(source.num_row_groups)]
        first, last = np.array([(span.min, span.max) for span in spans], np.int64).T
        for group in np.flatnonzero(slots.overlap(ranges, first, last)).tolist():
            for batch in source.iter_batches(rows, [group], schema.names):
                slot = np.asarray(batch["slot"])
                wanted = slots.overlap(ranges, slot, slot)
                if wanted.any():
                    yield (batch if wanted.all() else batch.filter(wanted)).cast(schema)


def _leaves(schema: pa.Schema) -> list[str]:
    return [f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name for field in schema]

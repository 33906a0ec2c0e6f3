"""Parquet files that are sorted by slot: writing them, and reading many side by side in bounded memory."""

import contextlib
import heapq
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longhist.jobs.errors import JobError, TransientError
from longhist.jobs.storage import locate, sync
from longhist.jobs.warehouse import slots
from longhist.model.inputs.history import HOUR, Ints

CHUNK_ROWS = 1 << 17
CHUNK_BYTES = 64 << 20
LARGE_SLOT_ROWS = 1 << 17  # or CHUNK_BYTES
# A row group is the least that can be read, so it is what reading one user costs.
ROW_GROUP_ROWS = 1 << 13
ROW_GROUP_BYTES = 2 << 20
MAX_GROUPS_PER_READ = 4
REPETITIVE = ["user", "surface", "page", "device", "position", "delivery", "item_id", "text", "file", "reason", "state"]

Chunk = list[pa.Table]
"""The rows of some slots, with one table for each side of a scan."""


@dataclass(frozen=True)
class DataFile:
    table: str
    path: str  # within the table
    size: int
    rows: int
    first_slot: int
    last_slot: int
    # For events: whole hours that enclose every timestamp and click. Release 0.1.0 did not record them.
    first_at: int | None = None
    last_at: int | None = None

    @property
    def uri(self) -> str:
        return f"{self.table}/{self.path}"

    @property
    def partition(self) -> str:
        """The value of the table's partition column: a kind of row, or a model version."""
        return self.path.partition("/")[0].partition("=")[2]

    @property
    def ranges(self) -> slots.Ranges:
        return [(self.first_slot, self.last_slot + 1)]

    @property
    def label(self) -> str:
        return self.path.partition("/")[2].partition("-")[0]

    @contextlib.contextmanager
    def open(self, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
        files, path = locate(self.uri)
        try:
            with files.open_input_file(path) as stream:
                yield pq.ParquetFile(stream, metadata=footer, pre_buffer=True, page_checksum_verification=True)
        except FileNotFoundError:
            advice = "If upkeep removed it while this job ran, run the job again."
            raise TransientError(f"{self.uri} is gone. {advice}") from None
        except pa.ArrowInvalid as error:
            raise JobError(f"{self.uri} is damaged ({error}). Restore it from a copy.") from None

    def read(self, columns: Sequence[str]) -> pa.Table:
        with self.open() as source:
            return source.read(columns)

    def row_groups(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with self.open() as source:
            yield from (source.read_row_group(group, columns) for group in range(source.num_row_groups))


@dataclass(frozen=True)
class Folder:
    """Where one partition's files go. They are no part of the table until they are committed."""

    table: str
    name: str  # such as "kind=event"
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
        self._path = f"{folder.name}/{folder.label}-{uuid.uuid4().hex}.parquet"
        self._writer: pq.ParquetWriter | None = None
        self._held: list[pa.Table] = []
        self._rows, self._first, self._last = 0, slots.SLOTS - 1, 0
        self._times: list[int] = []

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
        sync(uri := f"{self._folder.table}/{self._path}")
        files, path = locate(uri)
        first, last = sorted([self._first, self._last])  # all slots, for a file that has none
        hours = (min(self._times) // HOUR * HOUR, (max(self._times) // HOUR + 1) * HOUR) if self._times else ()
        size = files.get_file_info(path).size
        return [DataFile(self._folder.table, self._path, size, self._rows, first, last, *hours)]

    def _flush(self) -> None:
        if not self._held:
            return
        rows, self._held = pa.concat_tables(self._held), []
        for name in {"timestamp", "clicked_at"}.intersection(rows.column_names):
            self._times += [time.value for time in pc.min_max(rows[name]).values() if time.is_valid]
        if self._writer is None:
            files, path = locate(f"{self._folder.table}/{self._path}")
            files.create_dir(path.rpartition("/")[0])
            self._writer = pq.ParquetWriter(
                path,
                rows.schema,
                filesystem=files,
                compression={name: "none" if name == "vector" else "zstd" for name in _leaves(rows.schema)},
                use_dictionary=REPETITIVE,
                column_encoding={name: "DELTA_BINARY_PACKED" for name in rows.column_names if name == "timestamp"},
                write_statistics=["slot", "timestamp"],
                write_page_checksum=True,
            )
        for group in _row_groups(rows):
            self._writer.write_table(group)


def read_all(files: Iterable[DataFile], schema: pa.Schema) -> pa.Table:
    """For what is known to be small."""
    return pa.concat_tables([schema.empty_table(), *(file.read(schema.names) for file in files)])


def read_each(files: Sequence[DataFile], schema: pa.Schema, ranges: slots.Ranges = slots.ALL) -> Iterator[pa.Table]:
    """The rows in `ranges`, one file after another and a few row groups at a time. A slot may be split."""
    ranges = slots.as_array(ranges)
    for file in within(files, ranges):
        yield from map(pa.table, _pieces(file, schema, ranges, CHUNK_ROWS))


def size_of(files: Iterable[DataFile]) -> int:
    return sum(file.size for file in files)


def rewrite(file: DataFile, change: Callable[[pa.Table], pa.Table]) -> list[DataFile]:
    """A changed copy of `file`, beside it."""
    with file.open() as source:
        folder = Folder(file.table, file.path.partition("/")[0], source.schema_arrow, file.label)
        return folder.write(change(source.read_row_group(group)) for group in range(source.num_row_groups))


def scan(
    *sides: tuple[Sequence[DataFile], pa.Schema],
    ranges: slots.Ranges = slots.ALL,
    chunk_rows: int = CHUNK_ROWS,
    read_large: Callable[[slots.Ranges], Iterable[Chunk]] | None = None,
) -> Iterator[Chunk]:
    """Chunks of whole slots in rising order. Within a chunk, rows are in no order.

    However many files there are, one is open at a time. A slot that outgrows a chunk, as a bot's does, is left to
    `read_large`, whose chunks take its place. Without that, it is held whole.
    """
    ranges = slots.as_array(ranges)
    inputs = [(side, file) for side, (files, _) in enumerate(sides) for file in within(files, ranges)]
    overlap = sum(file.last_slot - file.first_slot + 1 for _, file in inputs) / slots.SLOTS
    rows_per_read = int(chunk_rows / max(overlap, 4))
    # Each file has given all its rows below its frontier, so all rows below the lowest frontier have been read.
    frontiers = [
        (file.first_slot, number, side, _pieces(file, sides[side][1], ranges, rows_per_read))
        for number, (side, file) in enumerate(inputs)
    ]
    heapq.heapify(frontiers)
    held: list[tuple[int, pa.RecordBatch]] = []
    done = new_rows = new_bytes = 0  # the slots below `done` have been yielded
    while frontiers:
        _, number, side, pieces = heapq.heappop(frontiers)
        if (piece := next(pieces, None)) is not None:
            held.append((side, piece))
            new_rows, new_bytes = new_rows + len(piece), new_bytes + piece.get_total_buffer_size()
            heapq.heappush(frontiers, (piece["slot"][-1].as_py(), number, side, pieces))
        if frontiers and new_rows < chunk_rows and new_bytes < CHUNK_BYTES:
            continue
        bound = max(done, frontiers[0][0] if frontiers else slots.SLOTS)
        chunk: list[list[pa.RecordBatch]] = [[] for _ in sides]
        for side, piece in _rows_between(held, done, bound):
            chunk[side].append(piece)
        held, done, new_rows, new_bytes = _rows_between(held, bound, slots.SLOTS), bound, 0, 0
        if any(chunk):
            yield [pa.Table.from_batches(parts, schema) for parts, (_, schema) in zip(chunk, sides, strict=True)]
        if read_large and _is_large([piece for _, piece in _rows_between(held, bound, bound + 1)]):
            held, done = _rows_between(held, bound + 1, slots.SLOTS), bound + 1
            yield from read_large([(bound, bound + 1)])


def within(files: Sequence[DataFile], ranges: slots.Ranges) -> list[DataFile]:
    first, last = np.array([(file.first_slot, file.last_slot) for file in files], np.int64).reshape(-1, 2).T
    return [file for file, wanted in zip(files, slots.overlap(ranges, first, last), strict=True) if wanted]


def _pieces(file: DataFile, schema: pa.Schema, ranges: Ints, rows_per_read: int) -> Iterator[pa.RecordBatch]:
    """The file's rows within `ranges`, a few row groups at a time. It is closed between them."""
    with file.open() as source:
        footer = source.metadata
    # The slot is every file's first column.
    spans = [footer.row_group(group).column(0).statistics for group in range(footer.num_row_groups)]
    first, last = np.array([(span.min, span.max) for span in spans], np.int64).T
    groups = np.flatnonzero(slots.overlap(ranges, first, last)).tolist()
    step = int(np.clip(rows_per_read * len(spans) // footer.num_rows, 1, MAX_GROUPS_PER_READ))
    for start in range(0, len(groups), step):
        with file.open(footer) as source:
            rows = source.read_row_groups(groups[start : start + step], schema.names)
        for batch in rows.to_batches():
            slot = np.asarray(batch["slot"])
            wanted = slots.overlap(ranges, slot, slot)
            if wanted.any():
                yield (batch if wanted.all() else batch.filter(wanted)).cast(schema)


def _rows_between(held: list[tuple[int, pa.RecordBatch]], start: int, end: int) -> list[tuple[int, pa.RecordBatch]]:
    cuts = ((side, piece, np.searchsorted(piece["slot"], [start, end]).tolist()) for side, piece in held)
    return [(side, piece[first:last]) for side, piece, (first, last) in cuts if first < last]


def _is_large(pieces: list[pa.RecordBatch]) -> bool:
    return sum(map(len, pieces)) > LARGE_SLOT_ROWS or sum(piece.nbytes for piece in pieces) > CHUNK_BYTES


def _row_groups(rows: pa.Table) -> list[pa.Table]:
    """Each part is measured again, since the wide rows may all be in one."""
    count = min(len(rows), max(len(rows) // ROW_GROUP_ROWS, rows.nbytes // ROW_GROUP_BYTES))
    if count <= 1:
        return [rows]
    size = -(-len(rows) // count)
    return [group for start in range(0, len(rows), size) for group in _row_groups(rows[start : start + size])]


def _leaves(schema: pa.Schema) -> list[str]:
    return [f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name for field in schema]

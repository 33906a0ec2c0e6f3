"""Avro container files."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa

from longhist.jobs.ingest.logs import records
from longhist.jobs.ingest.logs.inputs import Inputs
from longhist.jobs.ingest.logs.log_file import Layout, LogFile, Split, UnreadableError
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.logs.streams import READ_BYTES, next_start, open_bytes
from longhist.jobs.ingest.logs.survey import Survey

BATCH_BYTES = 1 << 20  # decompressed
SYNC_BYTES = 16  # the header ends with a random marker, and so does each block


def survey(file: LogFile, inputs: Inputs, split: Split) -> Survey:
    found = Survey()
    for batch in itertools.islice(_batches(file, split), 1 if file.sample else None):
        found.add(batch, inputs)
    return found


def layout(file: LogFile, inputs: Inputs, found: Survey) -> Layout:
    return replace(found.layout(inputs, can_split=True), has_rows=bool(found.header))


def read(file: LogFile, types: Types, split: Split) -> Iterator[pa.Table]:
    inputs = Inputs.of(file.settings)
    for batch in _batches(file, split):
        yield from records.columns(batch, types, inputs)


def _batches(file: LogFile, split: Split) -> Iterator[list[records.Record]]:
    with open_bytes(file) as stored:
        batch, size = list[Any](), 0
        try:
            for block in _blocks(io.BufferedReader(stored, READ_BYTES), split.of(file.size)):
                batch += block
                if (size := size + len(block.bytes_.getvalue())) >= BATCH_BYTES:
                    yield _checked(batch)
                    batch, size = [], 0
        except Exception as error:  # damage surfaces as whatever error the decoder runs into
            raise error if isinstance(error, UnreadableError) else OSError(repr(error)) from None
        yield _checked(batch)


def _blocks(stream: IO[bytes], share: range) -> Iterator[Any]:
    """Those that begin in this share of the bytes."""
    import fastavro

    blocks = fastavro.block_reader(stream)  # which reads the header now, and each block from where the stream then is
    if share.start > stream.tell():
        stream.seek(-SYNC_BYTES, io.SEEK_CUR)
        stream.seek(next_start(stream, share.start, stream.read(SYNC_BYTES)))
    return itertools.takewhile(lambda block: block.offset in share, blocks)


def _checked(batch: list[Any]) -> list[records.Record]:
    if not all(isinstance(record, dict) for record in batch):
        raise UnreadableError("its Avro values are not records.")
    return batch

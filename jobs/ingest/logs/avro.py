"""Avro container files."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from longhist.jobs.ingest.logs import records
from longhist.jobs.ingest.logs.inputs import Inputs
from longhist.jobs.ingest.logs.log_file import Layout, LogFile, Split, UnreadableError
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.logs.streams import READ_BYTES, open_bytes

BATCH_BYTES = 1 << 20  # as stored


def layout(file: LogFile, inputs: Inputs) -> Layout:
    found = records.layout(itertools.islice(_batches(file), 1 if file.sample else None), inputs)
    return replace(found, has_rows=bool(found.header))


def read(file: LogFile, types: Types, split: Split) -> Iterator[pa.Table]:
    inputs = Inputs.of(file.settings)
    for batch in _batches(file):
        yield from records.columns(batch, types, inputs)


def _batches(file: LogFile) -> Iterator[list[records.Record]]:
    import fastavro

    with open_bytes(file) as stored:
        batch, size = list[Any](), 0
        try:
            for block in fastavro.block_reader(io.BufferedReader(stored, READ_BYTES)):
                batch += block
                if (size := size + block.size) >= BATCH_BYTES:
                    yield _checked(batch)
                    batch, size = [], 0
        except Exception as error:  # damage surfaces as whatever error the decoder runs into
            raise error if isinstance(error, UnreadableError) else OSError(repr(error)) from None
        yield _checked(batch)


def _checked(batch: list[Any]) -> list[records.Record]:
    if not all(isinstance(record, dict) for record in batch):
        raise UnreadableError("its Avro values are not records.")
    return batch

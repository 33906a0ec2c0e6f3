"""JSON objects, one to a line or several, as Firehose writes them."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import pyarrow as pa

from longhist.jobs.ingest.logs import records
from longhist.jobs.ingest.logs.inputs import Inputs
from longhist.jobs.ingest.logs.log_file import (
    MAX_ROW_CHARS,
    SHOWN_CHARS,
    Layout,
    LogFile,
    Split,
    UnreadableError,
    rejects,
)
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.logs.streams import open_text
from longhist.jobs.ingest.logs.survey import Survey

BATCH_CHARS = 2 << 20
NOT_JSON = "no whole JSON object"
TOO_LONG = f"over {MAX_ROW_CHARS:,} characters"

DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant={"Infinity": "inf", "-Infinity": "-inf"}.get)
GAP = re.compile(r"[\s,\x1e\ufeff]*")  # what writers put between objects
NEXT_OBJECT = re.compile(r'\}[ \t]*(?=\{[ \t]*")')


@dataclass
class _Batch:
    objects: list[records.Record] = field(default_factory=list)
    broken: dict[str, list[str]] = field(default_factory=lambda: {NOT_JSON: [], TOO_LONG: []})
    chars: int = 0


def survey(file: LogFile, inputs: Inputs, split: Split) -> Survey:
    found = Survey()
    with open_text(file, split) as text:
        for batch in itertools.islice(_batches(text), 1 if file.sample else None):
            found.add(batch.objects, inputs)
            found.has_rows |= any(batch.broken.values())
    return found


def layout(file: LogFile, inputs: Inputs, found: Survey) -> Layout:
    if found.has_rows and not found.header:
        raise UnreadableError(
            "it is not JSON Lines, which has each object whole on one line. "
            "If it is compressed or not UTF-8, set `compression` or `encoding`."
        )
    return found.layout(inputs, can_split=file.is_plain_utf8)


def read(file: LogFile, types: Types, split: Split) -> Iterator[pa.Table]:
    inputs = Inputs.of(file.settings)
    with open_text(file, split) as text:
        for batch in _batches(text):
            yield from itertools.starmap(rejects, batch.broken.items())
            yield from records.columns(batch.objects, types, inputs)


def _batches(text: IO[str]) -> Iterator[_Batch]:
    batch = _Batch()
    for found, size in _objects(text):
        if size > MAX_ROW_CHARS:
            batch.broken[TOO_LONG].append(found if isinstance(found, str) else "")
        elif isinstance(found, str):
            batch.broken[NOT_JSON].append(found)
        else:
            batch.objects.append(found)
        batch.chars += size
        if batch.chars >= BATCH_CHARS:
            yield batch
            batch = _Batch()
    yield batch


def _objects(text: IO[str]) -> Iterator[tuple[records.Record | str, int]]:
    """Each object, or the start of what stands in its place, and its length. A line is read in pieces if it is long."""
    held, is_rejected = "", False  # the unread end of a piece; and whether it continues a row that was too long
    while line := held + (piece := text.readline(MAX_ROW_CHARS)):
        is_cut = len(piece) == MAX_ROW_CHARS and not piece.endswith("\n")
        at, held = 0, ""
        while (at := GAP.match(line, at).end()) < len(line):  # type: ignore[union-attr]
            found, end = (None, 0) if is_rejected else _decode(line, at)
            if isinstance(found, dict):
                yield found, end - at
                at = end
                continue
            following = NEXT_OBJECT.search(line, at)
            if is_cut and not following and len(line) - at <= MAX_ROW_CHARS:
                held = line[at:]
                break
            end = following.end() if following else len(line)
            if not is_rejected:
                yield line[at : min(end, at + SHOWN_CHARS)].strip(), end - at
            at, is_rejected = end, is_cut and not following
            held = line[-2:] if is_rejected else ""  # the next object may begin across the cut
        is_rejected &= is_cut


def _decode(line: str, at: int) -> tuple[object, int]:
    try:
        return DECODER.raw_decode(line, at)
    except (ValueError, RecursionError):
        return None, at

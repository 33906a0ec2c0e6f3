"""JSON Lines. Spark parses the lines, with numbers as text so that no id is rounded; here we find their shape."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from longhist.jobs.config.sources import Files
from longhist.jobs.ingest.logs.discovery import LogFile
from longhist.jobs.ingest.logs.layout import (
    MAX_ROW_CHARS,
    NOT_TEXT,
    UNDECODABLE,
    Layout,
    UnreadableError,
    match_columns,
    open_text,
    rejects,
)

LINE = "__line"
NOT_JSON = "no JSON object on one line, or one whose nesting differs from the other rows'"
MAX_KEYS = 1000  # an object with more is a map, and stays JSON text

Shape = Any
"""None for null, "boolean", "text", "map", a list of one shape, or a dict of shapes."""


def survey(file: LogFile, settings: Files, wanted: Collection[str]) -> Layout:
    shape: dict[str, Shape] = {}
    has_rows = False
    for lines in _lines(file, settings):
        has_rows = True
        for line in lines:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            for key, value in row.items() if isinstance(row, dict) else ():
                if (known := shape.get(key)) != "text" or isinstance(value, list | dict):
                    shape[key] = widen(known, _shape_of(value))
    if has_rows and not shape:
        raise UnreadableError("it is not JSON Lines, which has one whole object on each line.")
    names = match_columns(list(shape), wanted)
    shapes = {name: shape[key] for name, key in names.items()}
    return Layout(
        header=list(shape), names=names, schema=pa.schema({LINE: pa.string()}), shape=shapes, has_rows=has_rows
    )


def read(file: LogFile, settings: Files, layout: Layout) -> Iterator[pa.Table]:
    for lines in _lines(file, settings):
        sound = [line for line in lines if len(line) <= MAX_ROW_CHARS and UNDECODABLE not in line]
        yield pa.table({LINE: pa.array(sound, pa.string())})
        if len(sound) < len(lines):
            yield rejects(f"over {MAX_ROW_CHARS:,} characters", [line for line in lines if len(line) > MAX_ROW_CHARS])
            yield rejects(NOT_TEXT, [line for line in lines if len(line) <= MAX_ROW_CHARS and UNDECODABLE in line])


def widen(one: Shape, other: Shape) -> Shape:
    """A shape for both. Where they cannot agree the more nested wins, and rows of the other are rejected."""
    if isinstance(one, dict) and isinstance(other, dict):
        merged = one | {key: widen(one.get(key), shape) for key, shape in other.items()}
        return merged if len(merged) <= MAX_KEYS else "map"
    if isinstance(one, list) and isinstance(other, list):
        return [widen(one[0], other[0])]
    return max(one, other, key=_rank)


def arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, dict) and shape:
        return pa.struct({key: arrow_type(inner) for key, inner in shape.items()})
    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    return pa.bool_() if shape == "boolean" else pa.string()


def _rank(shape: Shape) -> int:
    name = type(shape).__name__ if isinstance(shape, list | dict) else shape
    return [None, "boolean", "text", "list", "dict", "map"].index(name)


def _shape_of(value: object) -> Shape:
    if isinstance(value, dict):
        return {key: _shape_of(inner) for key, inner in value.items()}
    if isinstance(value, list):
        shape = None
        for inner in value if value and isinstance(value[0], list | dict | None) else value[:1]:
            shape = widen(shape, _shape_of(inner))
        return [shape]
    return None if value is None else "boolean" if isinstance(value, bool) else "text"


def _lines(file: LogFile, settings: Files) -> Iterator[list[str]]:
    with open_text(file, settings.encoding) as text:
        while block := text.readlines(4 << 20):
            if lines := [line for line in map(str.strip, block) if line]:
                yield lines

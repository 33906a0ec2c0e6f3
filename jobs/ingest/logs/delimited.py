"""CSV and TSV. Every value stays text, and columns are bound by their header."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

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

HEADER_WITHIN_LINES = 30
OPEN_QUOTE = (
    "a quote is opened and not closed, and swallows the rows after it (near {near!r}). "
    "Mend the row, or set `quoted = false` if quotes in this source are ordinary text."
)


def survey(file: LogFile, settings: Files, wanted: Collection[str]) -> Layout:
    """The header is the first line that names the most wanted columns, with whichever delimiter makes it so."""
    with open_text(file, settings.encoding) as text:
        lines = [text.readline(1 << 16) for _ in range(HEADER_WITHIN_LINES)]
        more = bool(text.read(1))
    if "\0" in lines[0] or lines[0].startswith(UNDECODABLE):
        raise UnreadableError(f'it is not {settings.encoding} text. Set `encoding`, such as "utf-16", or `format`.')
    layouts = []
    for (number, line), delimiter in itertools.product(enumerate(lines), "\t,;|" if file.format == "tsv" else ",;\t|"):
        if line.strip():
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            # A row of data may well repeat a value.
            known = len(match_columns(list({column.strip().lower() for column in header}), wanted))
            layouts.append(((known, -number, len(header)), header, delimiter))
    if not layouts:
        return Layout(has_rows=False)
    (_, number, _), header, delimiter = max(layouts, key=lambda layout: layout[0])
    names = match_columns(header, wanted)
    return Layout(
        header=header,
        names=names,
        schema=pa.schema(dict.fromkeys(names, pa.string())),
        delimiter=delimiter,
        skip_lines=1 - number,
        has_rows=more or not names or any(line.strip() for line in lines[1 - number :]),
    )


def read(file: LogFile, settings: Files, layout: Layout) -> Iterator[pa.Table]:
    misshapen: list[str] = []
    positions = [str(position) for position in range(len(layout.header))]

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misshapen.append(row.text)
        return "skip"

    with open_text(file, settings.encoding) as text:
        for _ in range(layout.skip_lines):
            text.readline()
        stream = _Utf8(text)
        with _rows_within_limit():
            batches = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(use_threads=False, block_size=4 * MAX_ROW_CHARS + 1, column_names=positions),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    quote_char=settings.quoted and '"',
                    newlines_in_values=True,
                    invalid_row_handler=set_aside,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string()), check_utf8=False),
            )
            for batch in batches:
                yield from _sound_rows(pa.table(batch), layout, stream)
    for row in misshapen:
        _refuse_swallowed_rows(row.partition('"')[2], layout, share=0.5)
    filled = [row for row in misshapen if row.strip(f" \t{layout.delimiter}")]
    yield rejects(f"more or fewer fields than the header's {len(positions)}", filled)


class _Utf8(io.RawIOBase):
    """Text as pyarrow wants it. It notes what has gone by, so that a clean file is spared the checks for it."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text, self._lead = text, "\n"  # pyarrow refuses a stream with nothing in it
        self.has_quotes = self.has_undecodable = False

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        block, self._lead = self._lead + self._text.read(MAX_ROW_CHARS), ""
        self.has_quotes |= '"' in block
        self.has_undecodable |= UNDECODABLE in block
        return block.encode()


def _sound_rows(rows: pa.Table, layout: Layout, stream: _Utf8) -> Iterator[pa.Table]:
    if pc.any(pc.equal(rows[0], "")).as_py():  # a spreadsheet saves an empty row as bare delimiters
        rows = rows.filter(functools.reduce(pc.or_, (pc.not_equal(column, "") for column in rows.columns)))
    for column in rows.columns if stream.has_quotes else ():
        for value in column.filter(pc.match_substring(column, "\n")).to_pylist():
            _refuse_swallowed_rows(value, layout)
    if not layout.names:
        yield rows.select([])
        return
    rows = pa.table({name: rows[layout.header.index(column)] for name, column in layout.names.items()})
    for name in rows.column_names if stream.has_undecodable else ():
        damaged = pc.match_substring(rows[name], UNDECODABLE)
        yield rejects(NOT_TEXT, rows[name].filter(damaged).to_pylist())
        rows = rows.filter(pc.invert(damaged))
    yield rows


def _refuse_swallowed_rows(value: str, layout: Layout, share: float = 1) -> None:
    """Text may have line breaks, but not a row's worth of delimiters for each of them, and a time among them."""
    breaks = sum(bool(line) for line in value.split("\n")[1:])
    is_dense = value.count(layout.delimiter) >= share * breaks * (len(layout.header) - 1) > 0
    if is_dense and re.search(r"\d\d[-/.]\d\d[-/.]\d\d|\d{9}", value):
        raise UnreadableError(OPEN_QUOTE.format(near=value[:60]))


@contextlib.contextmanager
def _rows_within_limit() -> Iterator[None]:
    try:
        yield
    except pa.ArrowInvalid as error:
        if "straddl" not in str(error):
            raise
        raise UnreadableError(f"a row has over {MAX_ROW_CHARS:,} characters, or a quote is never closed.") from None

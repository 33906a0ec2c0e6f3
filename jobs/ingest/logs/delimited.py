"""CSV and TSV. Every value stays text, a blank one is null, and columns are bound by their header."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from longhist.jobs.ingest.logs.inputs import Inputs, count_named, match_columns
from longhist.jobs.ingest.logs.log_file import (
    MAX_ROW_CHARS,
    NOT_TEXT,
    UNDECODABLE,
    Layout,
    LogFile,
    Split,
    UnreadableError,
    rejects,
)
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.logs.streams import open_text

HEADER_WITHIN_LINES = 30
LINE_CHARS = 1 << 16  # that are looked at for the header
DELIMITERS = {"csv": ",;\t|\x01", "tsv": "\t,;|\x01"}  # in order of preference; the last is Hive's
PART_OF_TIME = re.compile(r"\d\d[-/.]\d\d[-/.]\d\d|\d{9}")
WHOLE_TIME = re.compile(r"\d{2,4}[-/.]\d\d[-/.]\d{2,4}[T ]\d\d?:[\d:.+Z-]+|\d{10,19}(\.\d+)?")
OPEN_QUOTE = (
    "a quote is opened and not closed, and swallows the rows after it (near {near!r}). "
    "Mend the row, or set `quoted = false` if quotes in this source are ordinary text."
)


def layout(file: LogFile, inputs: Inputs) -> Layout:
    with open_text(file, Split()) as text:
        lines = [text.readline(LINE_CHARS) for _ in range(HEADER_WITHIN_LINES)]
        more = bool(text.read(1))
    if "\0" in lines[0] or lines[0].startswith((UNDECODABLE, f"\x1f{UNDECODABLE}")):
        raise UnreadableError(
            f'it is not {file.settings.encoding} text. Set `encoding`, such as "utf-16", or `compression` or `format`.'
        )
    if not any(map(str.strip, lines)) and not more:
        return Layout(has_rows=False)
    header, delimiter, skipped = _header(file, lines, inputs) if file.settings.header else _positions(file, lines)
    names = match_columns(header, inputs.fields)
    return Layout(
        header=header,
        names=names,
        types=dict.fromkeys(names, pa.string()),
        delimiter=delimiter,
        skip_lines=skipped,
        has_rows=more or not names or any(map(str.strip, lines[skipped:])),
        can_split=file.is_plain_utf8 and not file.settings.escape,
    )


def read(file: LogFile, types: Types, split: Split) -> Iterator[pa.Table]:
    layout, misshapen = file.layout, list[str]()
    positions = [str(position) for position in range(len(layout.header))]
    reason = f"more or fewer fields than the {'header' if file.settings.header else 'file'}'s {len(positions)}"

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misshapen.append(row.text)
        return "skip"

    def misshapen_so_far() -> pa.Table:
        rows = [misshapen.pop() for _ in range(len(misshapen))]
        for row in rows:
            _refuse_swallowed_rows(row.partition('"')[2], layout, share=0.5)
        return rejects(reason, [row for row in rows if row.strip(f" \t{layout.delimiter}")])

    with open_text(file, split) as text, _rows_within_limit():
        for _ in range(0 if split.index else layout.skip_lines):
            text.readline(LINE_CHARS)
        stream = _Utf8(text, file)
        batches = pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=4 * MAX_ROW_CHARS + 5, column_names=positions),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=file.settings.quoted and '"',
                escape_char=file.settings.escape not in (None, '"') and file.settings.escape,
                newlines_in_values=not layout.can_split,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(positions, pa.string()),
                check_utf8=False,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        for batch in batches:
            yield misshapen_so_far()
            yield from _sound_rows(pa.table(batch), layout, stream)
    yield misshapen_so_far()


def _header(file: LogFile, lines: Sequence[str], inputs: Inputs) -> tuple[list[str], str, int]:
    """The first line that names the most inputs, the delimiter that makes it so, and the lines up to the rows."""
    candidates = []
    for (number, line), delimiter in itertools.product(enumerate(lines), DELIMITERS[str(file.format)]):
        if line.strip():
            header = _fields(file, line, delimiter)
            known = count_named(header, inputs.fields)
            candidates.append(((known, -number, len(header)), (header, delimiter, number + 1)))
    if not candidates:
        raise UnreadableError(f"its first {HEADER_WITHIN_LINES} lines are blank.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _positions(file: LogFile, lines: Sequence[str]) -> tuple[list[str], str, int]:
    """With no header: the delimiter that splits the most lines alike, and columns named as Spark names them."""
    candidates = []
    for delimiter in DELIMITERS[str(file.format)]:
        widths = Counter(len(_fields(file, line, delimiter)) for line in lines if line.strip()) or Counter([1])
        count, width = max((count, width) for width, count in widths.items())
        is_named = (file.format, delimiter) == ("tsv", "\t")
        candidates.append(((width > 1, is_named, count, width), width, delimiter))
    _, width, delimiter = max(candidates, key=lambda candidate: candidate[0])
    return [f"_c{position}" for position in range(width)], delimiter, 0


def _fields(file: LogFile, line: str, delimiter: str) -> list[str]:
    settings = file.settings
    return next(
        csv.reader(
            [line.rstrip("\n")],
            delimiter=delimiter,
            skipinitialspace=True,
            escapechar=None if settings.escape in ('"', delimiter) else settings.escape,
            quoting=csv.QUOTE_MINIMAL if settings.quoted or settings.header else csv.QUOTE_NONE,
        )
    )


class _Utf8(io.RawIOBase):
    """Text as pyarrow wants it. It notes what has gone by, so that a clean file is spared the checks for it."""

    def __init__(self, text: io.TextIOWrapper, file: LogFile) -> None:
        self._text, self._file = text, file
        self._lead = "\n"  # pyarrow refuses a stream with nothing in it
        self.has_quotes = self.has_undecodable = False

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        block, self._lead = self._lead + self._text.read(MAX_ROW_CHARS), ""
        settings, delimiter = self._file.settings, self._file.layout.delimiter
        self.has_quotes |= '"' in block
        if (escape := settings.escape) and escape != '"':
            ends_in_escape = (len(block) - len(block.rstrip(escape))) % 2
            block = _keep_lone_escapes(block + self._text.read(ends_in_escape), escape, delimiter)
        elif self.has_quotes and settings.quoted and not escape and '\\"' in block:
            _refuse_escaped_quotes(block, delimiter)
        self.has_undecodable |= UNDECODABLE in block
        return block.encode()


def _keep_lone_escapes(block: str, escape: str, delimiter: str) -> str:
    r"""Spark writes C:\dir and \N as they are, where pyarrow would drop the backslash."""
    mark = re.escape(escape)
    return re.sub(f'({mark}[{mark}"\n{re.escape(delimiter)}])|{mark}', lambda match: match[1] or 2 * escape, block)


def _refuse_escaped_quotes(block: str, delimiter: str) -> None:
    """In standard CSV, a quote inside quotes is followed by another, a delimiter or the end of the line."""
    ends = f"\n{re.escape(delimiter)}"
    if found := re.search(rf'[{ends}]("(?!["{ends}])[^"\n]*\\"[^"{ends}])', block):
        raise UnreadableError(f"its quotes are escaped with a backslash ({found[1][-40:]}). Set escape = '\\'.")


def _sound_rows(rows: pa.Table, layout: Layout, stream: _Utf8) -> Iterator[pa.Table]:
    if rows[0].null_count:  # a spreadsheet saves an empty row as bare delimiters
        rows = rows.filter(functools.reduce(pc.or_, map(pc.is_valid, rows.columns)))
    for column in rows.columns if stream.has_quotes else ():
        for value in column.filter(pc.match_substring(column, "\n")).to_pylist():
            _refuse_swallowed_rows(value, layout)
    if not layout.names:
        yield rows.select([0])
        return
    rows = pa.table({name: rows[layout.header.index(column)] for name, column in layout.names.items()})
    for name in rows.column_names if stream.has_undecodable else ():
        damaged = pc.fill_null(pc.match_substring(rows[name], UNDECODABLE), False)
        yield rejects(NOT_TEXT, rows[name].filter(damaged).to_pylist())
        rows = rows.filter(pc.invert(damaged))
    yield rows


def _refuse_swallowed_rows(value: str, layout: Layout, share: float = 1) -> None:
    """Text may have line breaks. But not a line that is a row, nor a time and a row's delimiters for each line."""
    lines = [line.split(layout.delimiter) for line in value.split("\n")[1:] if line]
    has_row = any(len(fields) >= len(layout.header) > 1 and any(map(WHOLE_TIME.fullmatch, fields)) for fields in lines)
    is_dense = value.count(layout.delimiter) >= share * len(lines) * (len(layout.header) - 1) > 0
    if has_row or (is_dense and PART_OF_TIME.search(value)):
        raise UnreadableError(OPEN_QUOTE.format(near=value[:60]))


@contextlib.contextmanager
def _rows_within_limit() -> Iterator[None]:
    try:
        yield
    except pa.ArrowInvalid as error:
        if "straddl" not in str(error):
            raise
        raise UnreadableError(f"a row has over {MAX_ROW_CHARS:,} characters, or a quote is never closed.") from None

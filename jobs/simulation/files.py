"""A log with one file a day, of which only the few days that rows can still arrive on are open."""

import contextlib
import json
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

FORMATS = ("csv", "csv.gz", "jsonl", "parquet")


class DailyLog:
    def __init__(self, folder: Path, file_format: str) -> None:
        self.rows = self.files = 0
        self._folder, self._format = folder, file_format
        self._open: dict[int, tuple[contextlib.ExitStack, Callable[[pa.Table], object]]] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def append(self, day: int, rows: pa.Table) -> None:
        if self._format != "parquet":
            text = rows["timestamp"].cast(pa.timestamp("ms")).cast(pa.string())
            rows = rows.set_column(
                0, "timestamp", pc.binary_join_element_wise(pc.replace_substring(text, " ", "T"), "Z", "")
            )
        if day not in self._open:
            stack = contextlib.ExitStack()
            path = self._folder / f"{date(1970, 1, 1) + timedelta(day)}.{self._format}"
            self._open[day] = stack, self._writer(stack, path, rows.schema)
            self.files += 1
        self._open[day][1](rows)
        self.rows += len(rows)

    def close(self, before: float = float("inf")) -> None:
        for day in [day for day in self._open if day < before]:
            self._open.pop(day)[0].close()

    def _writer(self, stack: contextlib.ExitStack, path: Path, schema: pa.Schema) -> Callable[[pa.Table], object]:
        sink = stack.enter_context(pa.output_stream(path))
        if self._format == "jsonl":
            return lambda rows: sink.write("".join(f"{json.dumps(row)}\n" for row in rows.to_pylist()).encode())
        plain = csv.WriteOptions(quoting_style="none", quoting_header="none")
        is_parquet = self._format == "parquet"
        writer = parquet.ParquetWriter(sink, schema) if is_parquet else csv.CSVWriter(sink, schema, write_options=plain)
        write: Callable[[pa.Table], object] = stack.enter_context(writer).write_table
        return write

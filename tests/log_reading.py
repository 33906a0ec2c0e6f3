"""Reading log files as `ingest` does, up to the point where Spark takes over."""

from dataclasses import dataclass, field

from longhist.jobs.config import Config
from longhist.jobs.config.sources import Source
from longhist.jobs.ingest.logs import reader
from longhist.jobs.ingest.logs.discovery import find_files
from longhist.jobs.ingest.logs.log_file import REASON, ROWS, VALUE, Split
from longhist.jobs.ingest.logs.shapes import filled


@dataclass
class Read:
    rows: list = field(default_factory=list)  # without their nulls
    rejects: list = field(default_factory=list)
    count: int = 0
    cause: str | None = None

    def column(self, name):
        return [row.get(name) for row in self.rows]


def listed(path, **settings):
    return find_files(Source(path=str(path), **settings), Config(surfaces={"feed": "ads"})).files


def read(path, splits=1, **settings):
    found = Read()
    for file in map(reader.examine, listed(path, **settings)):
        found.cause = found.cause or file.cause
        assert splits == 1 or file.layout.can_split
        for index in range(splits):
            for table in reader.read(file, filled(file.layout.types, {}), Split(index, splits)):
                table.validate(full=True)
                for row in table.to_pylist():
                    if row[ROWS] is not None:
                        found.count, found.cause = found.count + row[ROWS], found.cause or row[REASON]
                    elif row[REASON]:
                        found.rejects.append((row[REASON], row[VALUE]))
                    else:
                        found.rows.append({k: v for k, v in row.items() if v is not None and not k.startswith("__")})
    assert found.cause or found.count == len(found.rows) + len(found.rejects)
    return found

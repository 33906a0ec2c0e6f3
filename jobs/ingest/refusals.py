"""When a file is more likely misread than dirty. None of it lands, and the cause says what to mend."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from longhist.jobs.config import Config
from longhist.jobs.config.section import nearest
from longhist.jobs.ingest.logs.inputs import Fields, fields_in, words
from longhist.jobs.ingest.logs.log_file import LogFile
from longhist.jobs.ingest.logs.shapes import Types
from longhist.jobs.ingest.mapping.tally import Sign, Tally

# Null in any of these would change who did what, so a file that lacks their inputs is not read as if it had blanks.
ESSENTIAL = ("timestamp", "puid", "surface", "event_id", "clicked", "impression_id", "item_id")
UNIQUE_IDS = ("uuid", "insert_id", "$insert_id", "message_id", "messageid")


def lacks_a_column(config: Config, file: LogFile, known: Types) -> str | None:
    if file.format in ("jsonl", "table") or file.table or not file.layout.has_rows:
        return None  # JSON leaves out what is null, and a table has one schema
    source = config.sources[file.source]
    essential = fields_in([source.where or "", *(source.columns.get(name, "") for name in ESSENTIAL)])
    for path in _missing(essential, known, file.layout.types):
        return (
            f'it has no column "{path}", which other files of sources.{file.source} have. '
            f"{nearest(path, file.layout.header)}\nMend the file, or give such files a source of their own."
        )
    return None


def too_many_rejects(file: LogFile, tally: Tally, valid_in_source: int) -> str | None:
    # A table that is read by day has its wrong timestamps on days of their own, which count against the whole table.
    is_stray_day = file.format == "table" and "=" not in file.name and not tally.valid
    rows = tally.rows + (valid_in_source if is_stray_day else 0)
    if not (0 < tally.rejected == rows or (tally.rejected >= 10 and tally.rejected * 100 > rows)):
        return None
    count, reason, example = max(tally.reasons)
    others = f", and {tally.rejected - count:,} have other faults" if count < tally.rejected else ""
    hint = ", or state its `timestamp_format`" if reason.startswith("no timestamp") else ""
    if reason.startswith("no puid"):
        hint = ": map a device id to uniq_id, or leave such rows out with `where`"
    return (
        f'{count:,} of {tally.rows:,} rows have {reason} (such as "{example}"){others}. None of the file has landed.\n'
        f"Mend the file, or its mapping in longhist.toml under [sources.{file.source}.columns]{hint}."
    )


def misnamed_id(
    config: Config, files: Sequence[LogFile], tallies: Mapping[int, Tally], known: Mapping[str, Types]
) -> str | None:
    """Whether an unmapped column of these files, all of one source, is plainly not the id that it is named for."""
    name = files[0].source
    signs = sum((tallies[file.delivery].signs for file in files), Counter[int]())
    clashes = sum((tallies[file.delivery].clashes for file in files), Counter[int]())
    where = f"Under [sources.{name}.columns] in longhist.toml,"

    has_no_ids = all(
        known.get(other) and "event_id" not in {*source.columns, *known[other]}
        for other, source in config.sources.items()
    )
    if signs[Sign.UNCLICKED_CLICK] or (signs[Sign.CLICK_WITH_ITEM] and has_no_ids):
        return (
            "its column impression_id would make each row a click on another impression, but the rows look like "
            f'impressions.\n{where} set event_id = "impression_id" if they are, or impression_id = "impression_id" if '
            "they are clicks."
        )

    weak = (Sign.NUMBER_AS_ID, Sign.WORD_AS_ID)
    with_id, weak_clashes = sum(signs[sign] for sign in (*weak, Sign.OTHER_ID)), sum(clashes[sign] for sign in weak)
    columns = {column.lower() for file in files for column in file.layout.header}
    unique = sorted(columns.intersection(UNIQUE_IDS) - words(config.sources[name].columns.values()))
    if (weak_clashes >= 2 and 100 * weak_clashes > with_id) or (
        clashes.total() >= 10 and 2 * clashes.total() >= with_id
    ):
        found = f"{clashes.total():,} rows would be dropped as copies of an event with another time and another item"
    elif unique and 0 < signs[Sign.NUMBER_AS_ID] == with_id:
        found = f'it holds small numbers, as a counter does, beside a column "{unique[0]}"'
    else:
        return None
    return (
        f"its column event_id does not look like the id of an event: {found}.\n{where} map event_id to a column that "
        'is unique, or to "null" for none, or to "event_id" if it is right.'
    )


def _missing(wanted: Fields, known: Types, own: Types) -> Iterator[str]:
    known, own = ({name.lower(): kind for name, kind in types.items()} for types in (known, own))
    for name in sorted(wanted.keys() & known.keys()):
        if name not in own:
            yield name
        elif pa.types.is_struct(known[name]) and pa.types.is_struct(own[name]):
            inner = [{field.name: field.type for field in types[name]} for types in (known, own)]
            yield from (f"{name}.{path}" for path in _missing(wanted[name], *inner))

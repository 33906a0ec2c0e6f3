"""From a source's own columns to the event columns, with a reason beside each row that cannot be an event."""

import contextlib
import functools
import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from pyspark.errors import AnalysisException, IllegalArgumentException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from longhist.jobs.config.section import nearest
from longhist.jobs.config.sources import ITEM_COLUMNS, LOG_COLUMNS, Catalog, Source
from longhist.jobs.ingest.logs import values
from longhist.jobs.ingest.logs.layout import DELIVERY, REASON, ROWS, SHOWN_CHARS, VALUE, words
from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.model.inputs.history import EVENT_SCHEMA

DETAILS = [name for name in EVENT_SCHEMA.names if name not in ("user", "timestamp", "surface", "clicked_at")]
FAULT = "__fault"
TYPES = {column.name: column.dataType for column in from_arrow_schema(COPY_SCHEMA)}


class MappingError(ValueError):
    """The mapping does not fit these files."""


@dataclass(frozen=True)
class Origin:
    """What a message needs to point at a mapping."""

    table: str  # as in "sources.impressions"
    header: Sequence[str]


def map_events(
    raw: DataFrame, source: Source, origin: Origin, items: DataFrame | None, surfaces: Collection[str], latest: datetime
) -> DataFrame:
    """The columns of `events`, and beside them each reject's reason and value, and each file's count of rows."""
    sql = _expressions(source.columns, LOG_COLUMNS, raw.columns)
    for needed in (["timestamp"], ["puid", "uniq_id"], ["surface", "impression_id"]):
        if not sql.keys() & needed:
            raise MappingError(
                f'it has no column "{needed[0]}" (it has {", ".join(origin.header)}).\n'
                f"Map it in longhist.toml, under [{origin.table}.columns]."
            )
    if items is not None and "item_id" not in sql:
        raise MappingError(
            f"it has a catalog but no item_id.\nMap it in longhist.toml, under [{origin.table}.columns]."
        )

    # Spark fixes an expression's time zone when it analyses it, which is at once.
    with _time_zone(raw, source.timezone):
        rows = _apply(raw, sql | ({"where": source.where} if source.where else {}), origin)
        if source.where:
            undecided = _failed_cast(source.where, "where", raw.columns)
            noted = F.col(REASON).isNotNull() | F.col(ROWS).isNotNull()
            rows = rows.where(noted | _mapped("where").cast("boolean") | undecided)
        rows, typed = _convert(rows, list(sql), origin, source.timestamp_format)

    def get(name: str) -> Column:
        return _typed(name) if name in sql else F.lit(None).cast(TYPES.get(name, "string"))

    def shown(*names: str) -> Column:
        return _shown([sql[name] for name in names if name in sql], raw.columns)

    is_click = get("impression_id").isNotNull()
    user = F.coalesce(F.concat(F.lit("puid:"), get("puid")), F.concat(F.lit("uniq:"), get("uniq_id")))
    faults = [
        (reason, _failed_cast(expression, name, raw.columns), _shown([expression], raw.columns))
        for name, expression, reason in [
            ("where", source.where, "a value that `where` cannot use"),
            ("clicked", source.columns.get("clicked"), "a value that the mapping of clicked cannot use"),
        ]
        if expression
    ]
    faults += [
        (reason, test, shown("timestamp")) for reason, test in values.time_faults(get("timestamp"), latest).items()
    ]
    faults += [
        ("no puid or uniq_id", user.isNull(), shown("puid", "uniq_id")),
        ("no surface", get("surface").isNull() & ~is_click, shown("surface")),
        ("a surface that is not under [surfaces]", ~get("surface").isin(*surfaces), get("surface")),
        *((reason, test, shown(name)) for name, value in typed.items() for reason, test in value.faults.items()),
    ]
    events = rows.select(
        user.alias("user"),
        get("timestamp").alias("timestamp"),
        get("surface").alias("surface"),
        *(F.when(~is_click, get(name)).alias(name) for name in DETAILS),
        F.when(get("clicked").cast("boolean") & ~is_click, get("timestamp")).alias("clicked_at"),
        get("impression_id").alias("impression_id"),
        F.col(DELIVERY).alias("delivery"),
        _first_fault(faults),
        ROWS,
    )
    return _finish(_with_items(events.withColumn("key", _key()), items))


def map_items(raw: DataFrame, catalog: Catalog, origin: Origin) -> DataFrame:
    sql = _expressions(catalog.columns, ITEM_COLUMNS, raw.columns)
    if "item_id" not in sql or len(sql) < 2:
        raise MappingError(
            f"its catalog needs item_id and one of {', '.join(ITEM_COLUMNS[1:])} (it has {', '.join(origin.header)}).\n"
            f"Map them in longhist.toml, under [{origin.table}.columns]."
        )
    rows, typed = _convert(_apply(raw, sql, origin), list(sql), origin)
    faults = [
        (f"{reason}, in the catalog", test, _shown([sql[name]], raw.columns))
        for name, value in typed.items()
        for reason, test in value.faults.items()
    ]
    details = [_typed(name).alias(name) for name in typed if name != "item_id"]
    entry = F.struct(DELIVERY, F.struct(*details, _first_fault(faults)).alias("item"))
    return rows.select(_typed("item_id").alias("item_id"), entry.alias("entry"))


def only_counts(raw: DataFrame) -> DataFrame:
    """For files that cannot land."""
    nothing = (F.lit(None).cast(kind).alias(name) for name, kind in TYPES.items() if name != "delivery")
    return _finish(raw.select(*nothing, F.col(DELIVERY).alias("delivery"), _first_fault([]), ROWS))


def _key() -> Column:
    """Copies of an event share it. It is made before the catalog is joined, since catalogs change."""
    named = F.col("event_id").isNotNull() | F.col("impression_id").isNotNull()
    return F.when(named, _hash("user", "surface", "event_id", "impression_id")).otherwise(
        _hash("user", "surface", "timestamp", *DETAILS)
    )


def _hash(*names: str) -> Column:
    # xxhash64 skips nulls, so a number between the columns keeps a value from passing for its neighbour's.
    return F.xxhash64(*(part for number, name in enumerate(names) for part in (F.lit(number), F.col(name))))


def _with_items(events: DataFrame, items: DataFrame | None) -> DataFrame:
    """What the log itself says of an item comes first."""
    if items is None:
        return events
    given = items.select("item.*").columns
    joined = events.join(items, "item_id", "left")
    return joined.withColumns({name: F.coalesce(F.col(name), F.col("item")[name]) for name in given})


def _finish(events: DataFrame) -> DataFrame:
    events = events.select("*", f"{FAULT}.*")
    derived = {
        "slot": F.crc32(F.coalesce("user", VALUE, F.lit(""))),
        "content": _hash("surface", "timestamp", *DETAILS),
    }
    return events.select(*(derived.get(name, F.col(name)).alias(name) for name in TYPES), REASON, VALUE, ROWS)


def _expressions(mapped: Mapping[str, str], names: Sequence[str], present: Collection[str]) -> dict[str, str]:
    sql = {name: mapped.get(name, f"`{name}`") for name in names if name in mapped or name in present}
    if "impression_id" not in mapped and "impression_id" in words([mapped.get("event_id", "")]):
        sql.pop("impression_id", None)  # here it is the impression's own id, and does not make the row a click
    return sql


def _apply(raw: DataFrame, sql: Mapping[str, str], origin: Origin) -> DataFrame:
    texts = {column.name for column in raw.schema if column.dataType.typeName() == "string"}
    columns = {_name(name): _compare_exactly(expression, texts) for name, expression in sql.items()}
    try:
        return raw.withColumns({name: F.expr(expression) for name, expression in columns.items()})
    except (AnalysisException, IllegalArgumentException):
        for name, expression in sql.items():
            with _pointing_at(origin, name if name == "where" else f"columns.{name}"):
                raw.select(F.expr(expression))
        raise


def _compare_exactly(sql: str, texts: Collection[str]) -> str:
    """Spark compares text with a whole number by cutting off its fraction, so that "0.5" > 0 is false."""

    def widen(match: re.Match[str]) -> str:
        return f"double({match[1]}){match[2]}" if (match[1] or "").strip("`").lower() in texts else match[0]

    literal = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    compared = r"(?<![\w.`])(`[^`]+`|\w+)(\s*(?:[<>=!]{1,2}|\s(?:not\s+)?between\s)\s*-?\d{1,9}(?![\w.]))"
    return re.sub(f"{literal}|{compared}", widen, sql, flags=re.IGNORECASE)


def _convert(
    rows: DataFrame, names: Sequence[str], origin: Origin, time_format: str | None = None
) -> tuple[DataFrame, dict[str, values.Value]]:
    typed, schema = {}, rows.schema
    for name in names:
        given = values.Mapped(name, _mapped(name), schema[_name(name)].dataType, _typed(name))
        with _pointing_at(origin, f"columns.{name}"):
            typed[name] = (
                values.Value(values.time(given, time_format)) if name == "timestamp" else values.CONVERTERS[name](given)
            )
    with _pointing_at(origin, "columns"):
        return rows.withColumns({_name(name, "typed"): value.column for name, value in typed.items()}), typed


def _failed_cast(sql: str, name: str, present: Collection[str]) -> Column:
    """SQL with no branch that gives null for inputs that are all there has met a value that it could not cast."""
    inputs = _inputs([sql], present)
    if not inputs or re.search(r"\b(case|if|nullif|try_\w+|get_json_object)\b|[.\[]\D", sql, re.IGNORECASE):
        return F.lit(False)
    return _mapped(name).isNull() & ~functools.reduce(operator.or_, map(values.is_blank, inputs))


def _first_fault(faults: Sequence[tuple[str, Column, Column]]) -> Column:
    """The reason and the value. What the reader has noted on a row stands."""
    noted = F.col(REASON).isNotNull() | F.col(ROWS).isNotNull()
    fault = F.when(noted, F.struct(REASON, VALUE))
    for reason, test, value in faults:
        fault = fault.when(test, F.struct(F.lit(reason).alias(REASON), F.substring(value, 1, SHOWN_CHARS).alias(VALUE)))
    return fault.alias(FAULT)


def _shown(sql: Sequence[str], present: Collection[str]) -> Column:
    return F.make_valid_utf8(F.concat_ws(", ", *(column.cast("string") for column in _inputs(sql, present))))


def _inputs(sql: Sequence[str], present: Collection[str]) -> list[Column]:
    return [F.col(f"`{name}`") for name in sorted(words(sql) & set(present))]


def _name(name: str, stage: str = "mapped") -> str:
    return f"__{stage}_{name}"


def _mapped(name: str) -> Column:
    return F.col(_name(name))


def _typed(name: str) -> Column:
    return F.col(_name(name, "typed"))


@contextlib.contextmanager
def _time_zone(rows: DataFrame, zone: str) -> Iterator[None]:
    rows.sparkSession.conf.set("spark.sql.session.timeZone", zone)
    try:
        yield
    finally:
        rows.sparkSession.conf.set("spark.sql.session.timeZone", "UTC")


@contextlib.contextmanager
def _pointing_at(origin: Origin, key: str) -> Iterator[None]:
    try:
        yield
    except (AnalysisException, IllegalArgumentException, ParseException, values.WrongTypeError) as error:
        if missing := re.match(r"\[UNRESOLVED_COLUMN.*? name `([^`]+)`", str(error)):
            cause = f'it has no column "{missing[1]}". {nearest(missing[1], origin.header)}'
        else:
            cause = re.sub(r"^\[\S+\] | SQLSTATE.*", "", str(error).strip().partition("\n")[0]).rstrip(".") + "."
        raise MappingError(f"{cause}\nMend {origin.table}.{key} in longhist.toml.") from None

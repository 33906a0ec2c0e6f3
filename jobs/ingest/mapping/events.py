"""From a source's own columns to the event columns, with a reason beside each row that cannot be an event."""

from collections.abc import Collection, Mapping
from datetime import datetime

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from longhist.jobs.config.sources import LOG_COLUMNS, Source
from longhist.jobs.ingest.logs.inputs import words
from longhist.jobs.ingest.logs.log_file import DELIVERY, REASON, ROWS, VALUE
from longhist.jobs.ingest.mapping import sql, values
from longhist.jobs.ingest.mapping.landing import IS_EXTRA, SIGN
from longhist.jobs.ingest.mapping.sql import FAULT, ITEM_NUMBER, MappingError, Origin
from longhist.jobs.ingest.mapping.tally import Sign
from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.model.inputs.history import EVENT_SCHEMA
from longhist.model.inputs.resolution import click_within

DETAILS = [name for name in EVENT_SCHEMA.names if name not in ("user", "timestamp", "surface", "clicked_at")]
TYPES = {column.name: column.dataType for column in from_arrow_schema(COPY_SCHEMA)}


def map_events(
    raw: DataFrame, source: Source, origin: Origin, items: DataFrame | None, surfaces: Collection[str], latest: datetime
) -> DataFrame:
    """The columns of `events`, and beside them each reject's reason and value, and each file's count of rows."""
    given = _expressions(source, raw.columns, origin, has_catalog=items is not None)
    with_where = given | ({"where": source.where} if source.where else {})
    rows, per_item, faults = sql.explode(raw, with_where, origin)
    if faults and "event_id" in given and per_item["event_id"] == given["event_id"]:
        raise MappingError(
            "the items that `explode` makes of a row would share its event_id, and so be one event.\n"
            f'Under [{origin.section}.columns], explode an id for each item, or set event_id = "null".'
        )
    rows = sql.apply(rows, per_item, origin)
    if source.where:
        undecided = sql.failed_cast(per_item["where"], "where", raw.columns)
        rows = rows.where(sql.is_note() | sql.mapped("where").cast("boolean") | undecided)
    rows, converted = sql.convert(rows, {name: per_item[name] for name in given}, origin, source.timestamp_format)

    def get(name: str) -> Column:
        return sql.typed(name) if name in given else F.lit(None).cast(TYPES.get(name, "string"))

    def shown(*names: str) -> Column:
        return sql.shown_inputs([with_where[name] for name in names if name in with_where], raw.columns)

    impression = F.lit(click_within(source.clicks_within)) if source.clicks_within else get("impression_id")
    is_click, by_item = impression.isNotNull(), bool(source.clicks_within)
    user = F.coalesce(F.concat(F.lit("puid:"), get("puid")), F.concat(F.lit("uniq:"), get("uniq_id")))
    faults += [
        (f"a value that {what} cannot use", sql.failed_cast(per_item[name], name, raw.columns), shown(name))
        for name, what in (("where", "`where`"), ("clicked", "the mapping of clicked"))
        if name in source.columns or (name == "where" and source.where)
    ]
    faults += [
        *((reason, test, shown("timestamp")) for reason, test in values.time_faults(get("timestamp"), latest).items()),
        *((reason, test, shown(name)) for name, value in converted.items() for reason, test in value.faults.items()),
        ("no puid or uniq_id", user.isNull(), shown("puid", "uniq_id")),
        ("no surface", get("surface").isNull() & ~is_click, shown("surface")),
        ("a surface that is not under [surfaces]", ~get("surface").isin(*surfaces), get("surface")),
        *([("no item_id, which `clicks_within` needs", get("item_id").isNull(), shown("item_id"))] if by_item else []),
    ]
    events = rows.select(
        user.alias("user"),
        get("timestamp").alias("timestamp"),
        get("surface").alias("surface"),
        *(F.when(~is_click | F.lit(by_item and name == "item_id"), get(name)).alias(name) for name in DETAILS),
        F.when(get("clicked").cast("boolean") & ~is_click, get("timestamp")).alias("clicked_at"),
        impression.alias("impression_id"),
        F.col(DELIVERY).alias("delivery"),
        sql.first_fault(faults),
        ROWS,
        (F.col(ITEM_NUMBER) > 0).alias(IS_EXTRA),
        _sign(source, given).alias(SIGN),
    )
    return _finish(_with_items(events.withColumn("key", _key(by_item)), None if by_item else items))


def only_counts(raw: DataFrame) -> DataFrame:
    """For files that cannot land."""
    nothing = (F.lit(None).cast(kind).alias(name) for name, kind in TYPES.items() if name != "delivery")
    notes = sql.first_fault([]), F.col(ROWS), F.lit(False).alias(IS_EXTRA), F.lit(None).cast("int").alias(SIGN)
    return _finish(raw.select(*nothing, F.col(DELIVERY).alias("delivery"), *notes))


def _expressions(source: Source, present: Collection[str], origin: Origin, has_catalog: bool) -> dict[str, str]:
    given = sql.expressions(source.columns, LOG_COLUMNS, present)
    # A column that is mapped to one of these is the impression's own id, and does not make the row a click.
    is_own_id = "impression_id" in words(source.columns.get(name, "") for name in ("event_id", "request_id"))
    if "impression_id" not in source.columns and (is_own_id or source.clicks_within):
        given.pop("impression_id", None)
    needed = [["timestamp"], ["puid", "uniq_id"], ["item_id"] if source.clicks_within else ["surface", "impression_id"]]
    for names in needed:
        if not given.keys() & names:
            raise MappingError(
                f'it has no column "{names[0]}" (it has {", ".join(origin.header)}).\n'
                f"Map it in longhist.toml, under [{origin.section}.columns]."
            )
    if has_catalog and "item_id" not in given:
        raise MappingError(
            f"it has a catalog but no item_id.\nMap it in longhist.toml, under [{origin.section}.columns]."
        )
    return given


def _sign(source: Source, given: Mapping[str, str]) -> Column:
    """What a row says about an unmapped column that has the name of an id. `refusals.py` weighs the signs."""
    sign = F.when(F.lit(False), 0)
    if given.keys() >= {"impression_id", "item_id"} and "impression_id" not in source.columns:
        names_both = sql.typed("impression_id").isNotNull() & sql.typed("item_id").isNotNull()
        if "clicked" in given:
            has_own_id = sql.typed("event_id").isNotNull() if "event_id" in given else F.lit(True)
            sign = sign.when(names_both & has_own_id & ~sql.typed("clicked"), Sign.UNCLICKED_CLICK.value)
        sign = sign.when(names_both, Sign.CLICK_WITH_ITEM.value)
    if "event_id" in given and "event_id" not in source.columns and not source.clicks_within:
        event_id = sql.typed("event_id")
        size = F.octet_length(event_id)  # spares most ids the patterns
        sign = sign.when((size <= 9) & event_id.rlike(r"^\d+$"), Sign.NUMBER_AS_ID.value)
        sign = sign.when((size < 32) & event_id.rlike(r"^\D{3,}$"), Sign.WORD_AS_ID.value)
        sign = sign.when(event_id.isNotNull(), Sign.OTHER_ID.value)
    return sign


def _key(by_item: bool) -> Column:
    """Copies of an event share it. It is made before the catalog is joined, since catalogs change."""
    if by_item:
        return _hash("user", "surface", "timestamp", "item_id", "impression_id")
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
    columns = (derived.get(name, F.col(name)).alias(name) for name in TYPES)
    return events.select(*columns, REASON, VALUE, ROWS, IS_EXTRA, SIGN)

"""From whatever a mapping gives to the event columns' types. A value that cannot be read is a fault, never a guess."""

from dataclasses import dataclass, field
from datetime import datetime

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from longhist.model.history import to_micros

MAX_ID_CHARS = 1_024
MAX_TEXT_CHARS = 65_536
MAX_FEATURES = 1_024
MAX_EMBEDDING = 4_096
EARLIEST = to_micros(datetime.fromisoformat("1980-01-01T00:00Z"))

NOTHING = ["", "null", "nan", "\\n"]
EPOCH = r"^\d{9,19}(\.\d+)?$"
ISO_8601 = r"^\d{4}[-/]\d\d[-/]\d\d([Tt ]\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([Zz]|UTC|[+-]\d\d(:?\d\d)?)?)?$"


@dataclass(frozen=True)
class Value:
    column: Column
    faults: dict[str, Column] = field(default_factory=dict)  # each reason completes "rows have ..."


class WrongTypeError(ValueError):
    """The mapping gives a type that no row of this column can have."""


def identifier(name: str, raw: Column, kind: T.DataType) -> Value:
    if isinstance(kind, T.DoubleType | T.FloatType):  # what pandas makes of whole numbers with gaps
        exact = F.abs(raw) < 2 ** (53 if isinstance(kind, T.DoubleType) else 24)
        typed = F.when(raw == F.floor(raw), raw.cast("long").cast("string")).otherwise(raw.cast("string"))
        return Value(F.when(exact, typed), {f"a floating-point {name} that has lost digits": ~exact & ~F.isnan(raw)})
    typed = _unless_nothing(_trimmed(raw, kind))
    return Value(typed, {f"over {MAX_ID_CHARS:,} characters of {name}": _longer(typed, MAX_ID_CHARS)})


def label(name: str, raw: Column, kind: T.DataType) -> Value:
    return text(name, _trimmed(raw, kind), T.StringType())


def text(name: str, raw: Column, kind: T.DataType) -> Value:
    typed = F.nullif(_string(raw, kind), F.lit(""))
    too_long = _longer(typed, MAX_TEXT_CHARS)
    return Value(F.when(~too_long, typed), {f"over {MAX_TEXT_CHARS:,} characters of {name}": too_long})


def flag(name: str, raw: Column, kind: T.DataType) -> Value:
    if isinstance(kind, T.BooleanType):
        return Value(raw)
    given = _unless_nothing(_trimmed(raw, kind))
    number = given.cast("double")
    typed = F.coalesce(given.cast("boolean"), F.when(number.isin(0, 1), number == 1))
    return Value(typed, {f"a {name} value that is not 0/1, true/false or yes/no": given.isNotNull() & typed.isNull()})


def position(name: str, raw: Column, kind: T.DataType) -> Value:
    given = _unless_nothing(_trimmed(raw, kind))
    typed = given.cast("int")
    is_sound = (typed >= 1) & (typed == given.cast("double"))
    fault = given.isNotNull() & ~F.coalesce(is_sound, F.lit(False))
    return Value(typed, {f"a {name} that is not a whole number from 1 up": fault})


def features(name: str, raw: Column, kind: T.DataType) -> Value:
    """A list, or text: a JSON list, or else one feature."""
    faults = {}
    if isinstance(kind, T.MapType):
        items = F.transform(F.map_entries(raw), lambda entry: F.concat_ws("=", entry["key"], entry["value"]))
    elif isinstance(kind, T.StructType):
        items = F.array(*(F.concat(F.lit(f"{key}="), raw[key].cast("string")) for key in sorted(kind.names)))
    elif isinstance(kind, T.ArrayType):
        items = raw.cast("array<string>")
    else:
        given = _trimmed(raw, kind)
        items = F.when(given.startswith("["), F.from_json(given, "array<string>")).otherwise(F.array(given))
        faults[f"{name} that are not a JSON list"] = items.isNull()
    items = F.array_remove(F.array_except(items, F.array(F.lit(None).cast("string"))), "")
    too_many = (F.size(items) > MAX_FEATURES) | _longer(F.array_join(items, ""), MAX_TEXT_CHARS)
    faults[f"over {MAX_FEATURES:,} {name}, or over {MAX_TEXT_CHARS:,} characters of them"] = too_many
    return Value(F.when(F.size(items) > 0, items), faults)


def embedding(name: str, raw: Column, kind: T.DataType) -> Value:
    given = raw if isinstance(kind, T.ArrayType) else _unless_nothing(_trimmed(raw, kind))
    typed = (given if isinstance(kind, T.ArrayType) else F.from_json(given, "array<string>")).cast("array<float>")
    is_finite = F.forall(typed, lambda number: F.coalesce(F.abs(number) < 3e38, F.lit(False)))
    faults = {
        f"a {name} of over {MAX_EMBEDDING:,} numbers": F.size(typed) > MAX_EMBEDDING,
        f"a {name} that is not a list of finite numbers": given.isNotNull() & ~F.coalesce(is_finite, F.lit(False)),
    }
    return Value(F.when(F.size(typed) > 0, typed), faults)


def time(raw: Column, kind: T.DataType, pattern: str | None) -> Column:
    """Text and local times without an offset are in the session's time zone, as it is when this is analysed."""
    if isinstance(kind, T.TimestampType | T.TimestampNTZType | T.DateType):
        return raw.cast("timestamp")
    if isinstance(kind, T.NumericType) and not pattern:
        return _since_epoch(raw)
    given = _trimmed(raw, kind)
    if pattern:
        return F.try_to_timestamp(given, F.lit(pattern))
    # Spark's cast takes too much ("2027" is a time to it), and wants seconds before an offset.
    tidy = F.regexp_replace(F.translate(F.upper(given), "/,", "-."), r"^(.{11}\d\d?:\d\d)(?![:\d])", "$1:00")
    iso = F.coalesce(given.cast("timestamp"), tidy.cast("timestamp"))
    return F.when(given.rlike(ISO_8601), iso).when(given.rlike(EPOCH), _since_epoch(given))


def time_faults(typed: Column, latest: datetime) -> dict[str, Column]:
    return {
        "no timestamp that can be read": typed.isNull(),
        "a timestamp before 1980": F.unix_micros(typed) < EARLIEST,
        "a timestamp over a day in the future": F.unix_micros(typed) > F.lit(to_micros(latest)),
    }


def is_blank(raw: Column) -> Column:
    return _unless_nothing(F.trim(raw.cast("string"))).isNull()


def _since_epoch(number: Column) -> Column:
    """For any time from 1980 to 5000, the size of the number tells its unit."""
    whole, exact = number.cast("long"), number.cast("double")
    seconds, millis = (F.rint(exact * scale).cast("long") for scale in (1e6, 1e3))
    nanos = F.call_function("div", whole, F.lit(1000))
    return F.timestamp_micros(
        F.when(exact < 1e11, seconds).when(exact < 1e14, millis).when(exact < 1e17, whole).otherwise(nanos)
    )


def _string(raw: Column, kind: T.DataType) -> Column:
    if isinstance(kind, T.ArrayType | T.MapType | T.StructType):
        raise WrongTypeError(f"it is {kind.simpleString()}, where one value is wanted")
    if isinstance(kind, T.BinaryType):
        return F.coalesce(F.try_validate_utf8(raw.cast("string")), F.lower(F.hex(raw)))
    return raw.cast("string")


def _trimmed(raw: Column, kind: T.DataType) -> Column:
    return F.btrim(_string(raw, kind), F.lit(" \t\u00a0")) if isinstance(kind, T.StringType) else _string(raw, kind)


def _unless_nothing(given: Column) -> Column:
    return F.when((F.octet_length(given) > 4) | ~F.lower(given).isin(NOTHING), given)


def _longer(given: Column, chars: int) -> Column:
    return (F.octet_length(given) > chars) & (F.length(given) > chars)


CONVERTERS = {
    **dict.fromkeys(["puid", "uniq_id", "event_id", "impression_id", "request_id", "item_id"], identifier),
    **dict.fromkeys(["surface", "page", "device"], label),
    **dict.fromkeys(["query", "text"], text),
    **dict.fromkeys(["context_features", "item_features"], features),
    "clicked": flag,
    "position": position,
    "text_embedding": embedding,
}

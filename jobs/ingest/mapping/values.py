"""From whatever a mapping gives to the event columns' types. A value that cannot be read is a fault, never a guess."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from longhist.featurestore.ids import NO_ID, SCIENTIFIC, WHOLE_WITH_POINT
from longhist.model.inputs.history import to_micros
from longhist.model.inputs.requests import NO_LABEL, UNIX_TIME

MAX_ID_CHARS = 1_024
MAX_TEXT_CHARS = 65_536
MAX_FEATURES = 1_024
MAX_EMBEDDING = 4_096
EARLIEST = to_micros(datetime.fromisoformat("1980-01-01T00:00Z"))

ISO_8601 = r"^\d{4}[-/]\d\d[-/]\d\d(?:[Tt ]\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[Zz]|UTC|[+-]\d\d(?::?\d\d)?)?)?$"


@dataclass(frozen=True)
class Mapped:
    """One event column as the mapping gave it. Checks refer to its conversion, `typed`, which is computed once."""

    name: str
    raw: Column
    kind: T.DataType
    typed: Column

    @property
    def text(self) -> Column:
        if isinstance(self.kind, T.ArrayType | T.MapType | T.StructType):
            raise WrongTypeError(f"it is {self.kind.simpleString()}, where one value is wanted")
        if isinstance(self.kind, T.BinaryType):
            return F.coalesce(F.try_validate_utf8(self.raw.cast("string")), F.lower(F.hex(self.raw)))
        return self.raw.cast("string")

    @property
    def token(self) -> Column:
        """Without padding, and null where it is a placeholder such as NA."""
        return _null_if_in(F.trim(self.text), NO_ID)


@dataclass(frozen=True)
class Value:
    column: Column
    faults: dict[str, Column] = field(default_factory=dict)  # each reason completes "rows have ..."


class WrongTypeError(ValueError):
    """The mapping gives a type that no row of this column can have."""


def identifier(given: Mapped) -> Value:
    """As `featurestore.ids.read_id` reads it."""
    raw, kind = given.raw, given.kind
    if isinstance(kind, T.IntegralType):
        return Value(given.text)
    if isinstance(kind, T.DoubleType | T.FloatType):
        return label(given)
    token = given.token
    if isinstance(kind, T.DecimalType):
        token = F.when(raw == 0, "0").otherwise(given.text)  # Spark may write it as 0E-10
    if isinstance(kind, T.BinaryType):
        digits = F.lower(F.hex(raw))
        is_uuid = (F.length(raw) == 16) & ~digits.rlike("^([2-6].|7[^f])*$")  # unless it is printable ASCII
        dashed = F.regexp_replace(digits, "^(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
        token = F.when(is_uuid, _null_if_in(dashed, NO_ID)).otherwise(token)
    text, number = F.trim(given.text), given.text.cast("double")
    may_be_float = text.contains(".") | text.contains("+")  # spares most ids the patterns
    is_scientific = may_be_float & text.rlike(SCIENTIFIC)
    rounded = is_scientific & (text.contains("E+") | (number >= 2**53))
    typed = (
        F.when(~may_be_float, token)
        .when(rounded, None)
        .when(is_scientific & (number == F.floor(number)), number.cast("long").cast("string"))
        .otherwise(F.regexp_replace(token, WHOLE_WITH_POINT, "$1"))
    )
    return Value(typed, _id_faults(given, rounded))


def label(given: Mapped) -> Value:
    """A surface, page or device, which may well be called "NA" or "1.0"."""
    raw = given.raw
    if isinstance(given.kind, T.DoubleType | T.FloatType):  # what pandas makes of whole numbers with gaps
        exact = F.abs(raw) < 2 ** (53 if isinstance(given.kind, T.DoubleType) else 24)
        typed = F.when(raw == F.floor(raw), raw.cast("long").cast("string")).otherwise(given.text)
        return Value(F.when(exact, typed), _id_faults(given, ~exact & ~F.isnan(raw)))
    return Value(_null_if_in(F.trim(given.text), NO_LABEL), _id_faults(given, F.lit(False)))


def _id_faults(given: Mapped, rounded: Column) -> dict[str, Column]:
    return {
        f"a floating-point {given.name} that has lost digits": given.typed.isNull() & rounded,
        f"over {MAX_ID_CHARS:,} characters of {given.name}": _longer(given.typed, MAX_ID_CHARS),
    }


def text(given: Mapped) -> Value:
    too_long = _longer(given.text, MAX_TEXT_CHARS)
    typed = F.when((given.text != "") & ~too_long, given.text)
    return Value(typed, {f"over {MAX_TEXT_CHARS:,} characters of {given.name}": given.typed.isNull() & too_long})


def flag(given: Mapped) -> Value:
    if isinstance(given.kind, T.BooleanType):
        return Value(given.raw)
    number = given.text.cast("double")
    typed = F.when(given.text != "", F.coalesce(given.text.cast("boolean"), F.when(number.isin(0, 1), number == 1)))
    return Value(typed, {f"a {given.name} value that is not 0/1, true/false or yes/no": _unreadable(given)})


def position(given: Mapped) -> Value:
    whole = given.text.cast("int")
    typed = F.when((whole >= 1) & (~given.text.contains(".") | (whole == given.text.cast("double"))), whole)
    return Value(typed, {f"a {given.name} that is not a whole number from 1 up": _unreadable(given)})


def features(given: Mapped) -> Value:
    """A list, or text: a JSON list, or else one feature."""
    raw, kind, faults = given.raw, given.kind, {}
    if isinstance(kind, T.MapType):
        typed = _tidy(F.transform(F.map_entries(raw), lambda entry: _pair(entry["key"], entry["value"])))
    elif isinstance(kind, T.StructType):
        typed = _tidy(F.array(*(_pair(F.lit(key), raw[key]) for key in sorted(kind.names))))
    elif isinstance(kind, T.ArrayType):
        typed = _tidy(raw.cast("array<string>"))
    else:
        one, listed = F.trim(given.text), F.from_json(given.text, "array<string>")
        typed = F.when(one.startswith("["), _tidy(listed)).when(one != "", F.array(one))
        faults[f"{given.name} that are not a JSON list"] = given.typed.isNull() & one.startswith("[") & listed.isNull()
    too_many = (F.size(given.typed) > MAX_FEATURES) | _longer(F.array_join(given.typed, ""), MAX_TEXT_CHARS)
    return Value(
        typed, faults | {f"over {MAX_FEATURES:,} {given.name}, or {MAX_TEXT_CHARS:,} characters of them": too_many}
    )


def embedding(given: Mapped) -> Value:
    is_list = isinstance(given.kind, T.ArrayType)
    numbers = (given.raw if is_list else F.from_json(given.token, "array<string>")).cast("array<float>")
    is_finite = F.forall(given.typed, lambda number: F.coalesce(F.abs(number) < 3e38, F.lit(False)))
    faults = {
        f"a {given.name} of over {MAX_EMBEDDING:,} numbers": F.size(given.typed) > MAX_EMBEDDING,
        f"a {given.name} that is not a list of finite numbers": ~is_finite
        if is_list
        else ~is_finite | _unreadable(given),
    }
    return Value(numbers, faults)


def time(mapped: Mapped, pattern: str | None) -> Column:
    """Text and local times without an offset are in the session's time zone."""
    raw, kind = mapped.raw, mapped.kind
    if isinstance(kind, T.TimestampType | T.TimestampNTZType | T.DateType):
        return raw.cast("timestamp")
    if isinstance(kind, T.NumericType) and not pattern:
        return _since_epoch(raw)
    given = F.trim(mapped.text)
    if pattern:
        return F.try_to_timestamp(given, F.lit(pattern))
    # Spark's cast takes too much ("2027" is a time to it), and wants seconds before an offset.
    tidy = F.regexp_replace(F.translate(F.upper(given), "/,", "-."), r"^(.{11}\d\d?:\d\d)(?![:\d])", "$1:00")
    iso = F.coalesce(given.cast("timestamp"), tidy.cast("timestamp"))
    return F.when(given.rlike(ISO_8601), iso).when(given.rlike(UNIX_TIME), _since_epoch(given))


def time_faults(typed: Column, latest: datetime) -> dict[str, Column]:
    return {
        "no timestamp that can be read": typed.isNull(),
        "a timestamp before 1980": F.unix_micros(typed) < EARLIEST,
        "a timestamp over a day in the future": F.unix_micros(typed) > F.lit(to_micros(latest)),
    }


def is_blank(raw: Column) -> Column:
    return _null_if_in(F.trim(raw.cast("string")), NO_ID).isNull()


def _since_epoch(number: Column) -> Column:
    """For any time from 1980 to 5000, the size of the number tells its unit."""
    exact = number.cast("double")
    whole = F.coalesce(number.cast("long"), exact.cast("long"))
    seconds, millis = (F.rint(exact * scale).cast("long") for scale in (1e6, 1e3))
    nanos = F.call_function("div", whole, F.lit(1000))
    return F.timestamp_micros(
        F.when(exact < 1e11, seconds).when(exact < 1e14, millis).when(exact < 1e17, whole).otherwise(nanos)
    )


def _unreadable(given: Mapped) -> Column:
    return given.typed.isNull() & given.token.isNotNull()


def _pair(key: Column, value: Column) -> Column:
    return F.concat(key.cast("string"), F.lit("="), value.cast("string"))


def _tidy(items: Column) -> Column:
    """Without nulls, blanks and repeats; and null if that leaves nothing."""
    kept = F.array_except(items, F.array(F.lit(None).cast("string"), F.lit("")))
    return F.when(F.size(kept) > 0, kept)


def _null_if_in(token: Column, placeholders: Collection[str]) -> Column:
    return F.when(~token.isin(sorted(placeholders)), token)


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

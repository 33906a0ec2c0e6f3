"""A mapping's Spark SQL, applied to a source's columns. A mistake in it is reported by its key in the config."""

import contextlib
import functools
import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pyspark.errors import AnalysisException, IllegalArgumentException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from longhist.jobs.config.section import nearest
from longhist.jobs.ingest.logs.inputs import LITERAL, NAME, words
from longhist.jobs.ingest.logs.log_file import REASON, ROWS, SHOWN_CHARS, VALUE
from longhist.jobs.ingest.mapping import values

FAULT = "__fault"
ITEM_NUMBER = "__item_number"  # of a row that `explode` made, from 0

Fault = tuple[str, Column, Column]
"""A reason, which completes "rows have ..."; whether a row has it; and the value to record."""


class MappingError(ValueError):
    """The mapping does not fit these files."""


@dataclass(frozen=True)
class Origin:
    """What a message needs to point at a mapping."""

    section: str  # as in "sources.impressions"
    header: Sequence[str]

    @contextlib.contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except (AnalysisException, IllegalArgumentException, ParseException, values.WrongTypeError) as error:
            if missing := re.match(r"\[UNRESOLVED_COLUMN.*? name `([^`]+)`", str(error)):
                cause = f'it has no column "{missing[1]}". {nearest(missing[1], self.header)}'
            else:
                cause = re.sub(r"^\[\S+\] | SQLSTATE.*", "", str(error).strip().partition("\n")[0]).rstrip(".") + "."
            key = key if key in ("where", "columns") else f"columns.{key}"
            raise MappingError(f"{cause}\nMend {self.section}.{key} in longhist.toml.") from None


def expressions(columns: Mapping[str, str], names: Sequence[str], present: Collection[str]) -> dict[str, str]:
    """A column that already has its name needs no entry."""
    return {name: columns.get(name, f"`{name}`") for name in names if name in columns or name in present}


def apply(raw: DataFrame, sql: Mapping[str, str], origin: Origin) -> DataFrame:
    """With a `mapped` column for each expression."""
    texts = set(_text_paths(raw.schema))
    try:
        rows = raw.withColumns({_name(name): F.expr(_compare_exactly(each, texts)) for name, each in sql.items()})
        _ = rows.schema  # Spark Connect analyses it only now
    except (AnalysisException, IllegalArgumentException):
        for name, expression in sql.items():
            with origin.blaming(name.partition(" ")[0]):
                _ = raw.select(F.expr(expression)).schema
        raise
    return rows


def convert(
    rows: DataFrame, sql: Mapping[str, str], origin: Origin, time_format: str | None = None
) -> tuple[DataFrame, dict[str, values.Value]]:
    """With a `typed` column for each expression that `apply` was given."""
    found, schema = {}, rows.schema
    for name, expression in sql.items():
        # Checks come a step after conversions. A column that is only renamed would be carried there twice.
        raw = F.expr(expression) if re.fullmatch(NAME, expression) else mapped(name)
        given = values.Mapped(name, raw, schema[_name(name)].dataType, typed(name))
        with origin.blaming(name):
            is_time = name == "timestamp"
            found[name] = values.Value(values.time(given, time_format)) if is_time else values.CONVERTERS[name](given)
    with origin.blaming("columns"):
        rows = rows.withColumns({_name(name, "typed"): value.column for name, value in found.items()})
        _ = rows.schema
    return rows, found


def explode(raw: DataFrame, sql: Mapping[str, str], origin: Origin) -> tuple[DataFrame, dict[str, str], list[Fault]]:
    """A row for each item of the lists that `sql` explodes, and `sql` with that item in place of each call.

    Spark's own `explode` would drop rejects and counts, and pair every item of one list with every item of another.
    """
    lists: dict[str, str] = {}  # a list's SQL, and its key in the config
    rewritten, keeps_empty = {}, False
    for name, expression in sql.items():
        while call := _first_generator(expression):
            function, start, argument, end = call
            if function not in ("explode", "explode_outer"):
                raise MappingError(
                    f"{function} gives several columns.\nUse explode in {origin.section}.columns.{name}."
                )
            lists.setdefault(argument, f"{name} list {len(lists)}")
            keeps_empty |= function == "explode_outer"
            expression = f"{expression[:start]}__item.`{list(lists).index(argument)}`{expression[end:]}"
        rewritten[name] = expression
    if not lists:
        return raw.withColumn(ITEM_NUMBER, F.lit(0)), rewritten, []

    rows = apply(raw, {key: argument for argument, key in lists.items()}, origin)
    for key in lists.values():
        if not isinstance(kind := rows.schema[_name(key)].dataType, T.ArrayType):
            with origin.blaming(key.partition(" ")[0]):
                raise values.WrongTypeError(f"explode is given {kind.simpleString()}, where a list is wanted")
    sizes = [F.when(mapped(key).isNotNull(), F.size(mapped(key))) for key in lists.values()]
    shown = shown_inputs(list(lists), raw.columns)
    unusable = functools.reduce(operator.or_, (failed_cast(each, key, raw.columns) for each, key in lists.items()))
    uneven = F.coalesce(F.array_max(F.array(*sizes)) != F.array_min(F.array(*sizes)), F.lit(False))
    zipped = F.arrays_zip(*(F.coalesce(mapped(key), F.array()).alias(str(at)) for at, key in enumerate(lists.values())))
    is_single = is_note() | unusable | uneven
    rows = rows.select("*", F.posexplode_outer(F.when(~is_single, zipped)).alias(ITEM_NUMBER, "__item"))
    faults = [
        ("a value that `explode` cannot use", unusable, shown),
        ("exploded lists of unequal length", uneven, shown),
    ]
    return rows if keeps_empty else rows.where(is_single | F.col(ITEM_NUMBER).isNotNull()), rewritten, faults


def failed_cast(sql: str, name: str, present: Collection[str]) -> Column:
    """Whether SQL with no branch gave null although all its inputs were there. It then could not cast one of them."""
    inputs = _inputs([sql], present)
    if not inputs or re.search(r"\b(case|if|nullif|try_\w+|get_json_object)\b|[.\[]\D", sql, re.IGNORECASE):
        return F.lit(False)
    return mapped(name).isNull() & ~functools.reduce(operator.or_, map(values.is_blank, inputs))


def first_fault(faults: Sequence[Fault]) -> Column:
    """The reason and the value. The reader's own come first."""
    fault = F.when(is_note(), F.struct(REASON, VALUE))
    for reason, test, value in faults:
        fault = fault.when(test, F.struct(F.lit(reason).alias(REASON), F.substring(value, 1, SHOWN_CHARS).alias(VALUE)))
    return fault.alias(FAULT)


def is_note() -> Column:
    """Whether the row is the reader's reject or count, which must get through whatever the mapping says."""
    return F.col(REASON).isNotNull() | F.col(ROWS).isNotNull()


def shown_inputs(sql: Sequence[str], present: Collection[str]) -> Column:
    return F.make_valid_utf8(F.concat_ws(", ", *(column.cast("string") for column in _inputs(sql, present))))


def mapped(name: str) -> Column:
    return F.col(f"`{_name(name)}`")


def typed(name: str) -> Column:
    return F.col(_name(name, "typed"))


def _name(name: str, stage: str = "mapped") -> str:
    return f"__{stage}_{name}"


def _inputs(sql: Sequence[str], present: Collection[str]) -> list[Column]:
    return [F.col(f"`{name}`") for name in sorted(words(sql) & set(present))]


def _first_generator(sql: str) -> tuple[str, int, str, int] | None:
    """The function, where its call starts, its argument, and where the call ends."""
    tokens = rf"{LITERAL}|`[^`]+`|\b((?:(?:pos)?explode|inline)(?:_outer)?|stack)\s*\(|([()])"
    call, depth = None, 0
    for token in re.finditer(tokens, sql, re.IGNORECASE):
        call = call or (token if token[1] else None)
        if call and (token[1] or token[2]) and not (depth := depth + (-1 if token[2] == ")" else 1)):
            return call[1].lower(), call.start(), sql[call.end() : token.start()].strip(), token.end()
    return None


def _text_paths(struct: T.StructType) -> Iterator[str]:
    for field in struct:
        if isinstance(field.dataType, T.StringType):
            yield field.name.lower()
        elif isinstance(field.dataType, T.StructType):
            yield from (f"{field.name.lower()}.{path}" for path in _text_paths(field.dataType))


def _compare_exactly(sql: str, texts: Collection[str]) -> str:
    """Spark compares text with a whole number by cutting off its fraction, so that "0.5" > 0 is false."""

    def as_double(match: re.Match[str]) -> str:
        return f"double({match[1]}){match[2]}" if (match[1] or "").replace("`", "").lower() in texts else match[0]

    path = rf"(?<![\w.`])((?:{NAME})(?:\.(?:{NAME}))*)"
    comparison = r"(\s*(?:[<>=!]{1,2}|\s(?:not\s+)?between\s)\s*-?\d{1,9}(?![\w.]))"
    return re.sub(f"{LITERAL}|{path}{comparison}", as_double, sql, flags=re.IGNORECASE)

"""The `[sources]` tables: where logs are, and how their columns map to the event columns."""

import codecs
from typing import Literal
from zoneinfo import available_timezones

from pydantic import Field, field_validator

from longhist.jobs.config.section import Duration, Location, Section, nearest

ITEM_COLUMNS = ("item_id", "text", "item_features", "text_embedding")
LOG_COLUMNS = (
    *("timestamp", "puid", "uniq_id", "surface", "event_id", "clicked", "impression_id"),
    *("request_id", "query", "page", "device", "context_features", "position", *ITEM_COLUMNS),
)


def _known_columns(columns: dict[str, str], known: tuple[str, ...]) -> dict[str, str]:
    for name in columns:
        if name not in known:
            raise ValueError(f'unknown column "{name}". {nearest(name, known)}')
    return columns


class Files(Section):
    """Some files, and Spark SQL for the columns wanted from them."""

    path: Location
    format: Literal["csv", "tsv", "jsonl", "parquet", "delta"] | None = None
    encoding: str = "utf-8"
    quoted: bool = True
    columns: dict[str, str] = Field(default_factory=dict)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f'unknown encoding "{encoding}". Try "utf-16" or "cp1252".') from None


class Catalog(Files):
    @field_validator("columns")
    @classmethod
    def _item_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        return _known_columns(columns, ITEM_COLUMNS)


class Source(Files):
    where: str | None = None
    timezone: str = "UTC"
    timestamp_format: str | None = None
    catalog: Catalog | None = None
    overdue_after: Duration | None = None

    @field_validator("columns")
    @classmethod
    def _log_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        return _known_columns(columns, LOG_COLUMNS)

    @field_validator("timezone")
    @classmethod
    def _known_timezone(cls, timezone: str) -> str:
        if timezone != "UTC" and timezone not in available_timezones():
            raise ValueError(f'unknown time zone "{timezone}". Use an IANA name, such as "Europe/Berlin".')
        return timezone

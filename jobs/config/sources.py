"""The `[sources]` tables: where logs are, and how their columns map to the event columns."""

import codecs
from datetime import timedelta
from typing import Annotated, Literal, Self
from zoneinfo import available_timezones

from pydantic import Field, field_validator, model_validator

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
    format: Literal["csv", "tsv", "jsonl", "parquet", "orc", "avro", "delta", "iceberg"] | None = None
    compression: Literal["gzip", "bz2", "zstd", "lz4", "snappy", "deflate", "none"] | None = None
    encoding: str = "utf-8"
    header: bool = True
    quoted: bool = True
    escape: Annotated[str, Field(pattern=r"^[!-/:-@\[-`{-~]$")] | None = None
    columns: dict[str, str] = Field(default_factory=dict)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)  # refuses codecs that are not for text, such as hex
            return codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f'unknown encoding "{encoding}". Try "utf-16" or "cp1252".') from None


class CatalogFiles(Files):
    @field_validator("columns")
    @classmethod
    def _item_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        return _known_columns(columns, ITEM_COLUMNS)


class Source(Files):
    table: Annotated[str, Field(min_length=1)] | None = None
    where: str | None = None
    timezone: str = "UTC"
    timestamp_format: str | None = None
    catalog: CatalogFiles | None = None
    clicks_within: Annotated[Duration, Field(ge=timedelta(seconds=1))] | None = None
    overdue_after: Duration | None = None

    @model_validator(mode="before")
    @classmethod
    def _table_in_place_of_path(cls, keys: object) -> object:
        if not isinstance(keys, dict) or keys.get("table") is None:
            return keys
        if clash := sorted(keys.keys() & Files.model_fields.keys() - {"columns"}):
            raise ValueError(f"`table` is read through Spark's catalog, so it takes no `{clash[0]}`. Drop one of them.")
        return keys | {"path": f"table://{keys['table']}"}

    @model_validator(mode="after")
    def _one_way_to_find_the_impression(self) -> Self:
        if self.clicks_within and "impression_id" in self.columns:
            raise ValueError("`clicks_within` is for clicks that have no impression_id. Drop one of the two.")
        return self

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

"""What every table of `longhist.toml` has in common."""

import difflib
import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Known: {', '.join(names)}."


def parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhdw])\s*", str(value)):
        return timedelta(**{UNITS[match[2]]: float(match[1])})
    raise ValueError(f'{value!r} is not a duration. Write a number and a unit (s, m, h, d or w), such as "2d".')


def _locate(path: str, info: ValidationInfo) -> str:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return path.rstrip("/") if "://" in path else str(folder / Path(path.removeprefix("file:")).expanduser())


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Location = Annotated[str, Field(min_length=1), AfterValidator(_locate)]
"""A URI, or a path that was relative to the config file and is now absolute."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: object) -> object:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f'unknown key "{key}". {nearest(key, cls.model_fields)}')
        return table

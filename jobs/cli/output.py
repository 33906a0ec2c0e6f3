"""How a command prints its log, its report and its errors: for a person, a program or an Airflow task."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, is_dataclass
from datetime import date, timedelta
from typing import Any

import click

log = logging.getLogger(__name__)


def in_task() -> bool:
    """Whether a DAG started this command. `dags/tasks/output.py` reads what it then prints."""
    return bool(os.environ.get("LONGHIST_TASK"))


class LogFormatter(logging.Formatter):
    """Marks each line of a warning or an error as one. A task's log has times of its own."""

    def format(self, record: logging.LogRecord) -> str:
        time = "" if in_task() else f"{self.formatTime(record, '%H:%M:%S')} "
        level = f"[{record.levelname}] " if record.levelno >= logging.WARNING else ""
        return time + "\n".join(level + line for line in printable(super().format(record)).split("\n"))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logger = logging.getLogger("longhist")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def print_report(report: object, *, as_json: bool) -> None:
    if in_task():
        warnings: list[str] = getattr(report, "warnings", [])
        for line in _to_text(report).splitlines():
            if not any(warning in line for warning in warnings):
                log.info("%s", line)
        for warning in warnings:
            log.warning("%s", warning)
    click.echo(_to_json(report) if as_json else _to_text(report))


def print_error(message: str, *, transient: bool) -> None:
    if in_task():
        click.echo(json.dumps({"error": printable(message), "transient": transient}))
    else:
        click.echo(printable(message), err=True)


def printable(text: str) -> str:
    """Escape control characters, so that text from logs cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def _to_json(report: object) -> str:
    return json.dumps(report, default=_json_value)


def _json_value(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, date) else str(value)


def _to_text(report: object) -> str:
    if type(report).__str__ is not object.__str__:
        return printable(str(report))
    fields = json.loads(_to_json(report))
    fields.pop("failures", None)
    return printable("\n".join(_lines(fields)))


def _lines(fields: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        if value and isinstance(value, list) and isinstance(value[0], dict):
            value = {f"#{number}": item for number, item in enumerate(value, 1)}
        if isinstance(value, dict) and value:
            yield indent + name
            yield from _lines(value, indent + "  ")
        elif value not in (None, [], {}):
            shown = f"{value:,}" if type(value) is int else ", ".join(map(str, value)) if type(value) is list else value
            yield f"{indent}{name:<{width}}  {shown}"

"""What every command shares: `--config`, `--json`, logging and exit codes."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, is_dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from longhist.jobs.errors import JobError

EXTRAS = {
    **dict.fromkeys(["deltalake", "fsspec", "pyarrow", "tqdm"], "warehouse"),
    **dict.fromkeys(["safetensors", "torch"], "encode"),
    "pyspark": "spark",
    **dict.fromkeys(["catboost", "jinja2", "pandas"], "evaluate"),
    "airflow": "airflow",
    "tensorboard": "train",
}


def utc_time(text: str | datetime) -> datetime:
    """An ISO 8601 time, such as 2027-01-31 or 2027-01-31T09:00+01:00. Without an offset it is UTC."""
    time = datetime.fromisoformat(str(text))
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


CUTOFF = click.option("--cutoff", type=utc_time, metavar="TIME", help="ISO 8601.  [default: now minus the lag]")
DEVICE = click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), help="[default: as under [encode]]")


def command(*, needs_config: bool = True) -> Callable[[Callable[..., object]], click.Command]:
    """Make a command of a function that takes the config first and returns a report: a dataclass or a mapping.

    A report with a `__str__` of its own is shown that way to people. One with `failures` is printed, and then the
    command fails with them. Import heavy modules inside the function, so that `--help` stays quick.
    """

    def decorate(job: Callable[..., object]) -> click.Command:
        @functools.wraps(job)
        def run(config: Path | None, as_json: bool, **options: object) -> None:
            from longhist.jobs.config import load_config

            _log_to_stderr()
            with _plain_errors():
                with contextlib.redirect_stdout(sys.stderr):
                    report = job(load_config(config), **options) if needs_config else job(**options)
                click.echo(_to_json(report) if as_json else _to_text(report))
                if failures := getattr(report, "failures", None):
                    raise JobError("\n".join(failures))

        made = click.command()(run)
        made.params += [
            click.Option(["--config"], type=Path, metavar="FILE", help="[default: $LONGHIST_CONFIG, ./longhist.toml]"),
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object."),
        ]
        return made

    return decorate


def printable(text: str) -> str:
    """Text from logs must not drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("longhist")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except _mendable() as error:
        click.echo(printable(str(error)), err=True)
        sys.exit(getattr(error, "exit_code", 1))
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        sys.exit(f"This command needs {error.name}. Install longhist with its [{EXTRAS[error.name]}] extra.")


def _mendable() -> tuple[type[Exception], ...]:
    """Called only once something has gone wrong, which keeps these imports off the start-up path."""
    from longhist.featurestore import StoreError
    from longhist.model.manifest import ModelError

    return JobError, ModelError, OSError, StoreError


def _plain(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, date) else str(value)


def _to_json(report: object) -> str:
    return json.dumps(report, default=_plain)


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

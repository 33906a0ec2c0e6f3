"""What every command shares: `--config`, `--json`, logging and exit codes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import click

from longhist.jobs.cli.output import log_to_stderr, print_error, print_report
from longhist.jobs.cli.pinning import pinning
from longhist.jobs.cpus import limit_threads
from longhist.jobs.errors import JobError, TransientError

EXTRAS = {
    **dict.fromkeys(["deltalake", "fsspec", "prometheus_client", "pyarrow", "tqdm"], "warehouse"),
    **dict.fromkeys(["safetensors", "torch"], "encode"),
    **dict.fromkeys(["fastapi", "prometheus_client", "uvicorn"], "serve"),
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


def command(*, needs_config: bool = True, pins: bool = False) -> Callable[[Callable[..., object]], click.Command]:
    """Make a command of a function that takes the config first and returns a report: a dataclass or a mapping.

    A report with a `__str__` of its own is shown that way to people. One with `failures` is printed, and then the
    command fails with them. Import heavy modules inside the function: `--help` stays quick, and they load after
    their thread counts are set.
    """

    def decorate(job: Callable[..., object]) -> click.Command:
        job = pinning(job) if pins else job

        @functools.wraps(job)
        def run(config: Path | None, as_json: bool, **options: object) -> None:
            from longhist.jobs.config import load_config

            limit_threads()
            log_to_stderr()
            with _errors_without_traceback():
                with contextlib.redirect_stdout(sys.stderr):
                    report = job(load_config(config), **options) if needs_config else job(**options)
                print_report(report, as_json=as_json)
                if failures := getattr(report, "failures", None):
                    raise JobError("\n".join(failures))

        made = click.command()(run)
        made.params += [
            click.Option(["--config"], type=Path, metavar="FILE", help="[default: $LONGHIST_CONFIG, ./longhist.toml]"),
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object."),
        ]
        return made

    return decorate


@contextlib.contextmanager
def _errors_without_traceback() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        advice = f"Install longhist with its [{EXTRAS[error.name]}] extra."
        print_error(f"This command needs {error.name}. {advice}", transient=False)
        sys.exit(1)
    except Exception as error:
        # Imported only now, to keep them off the start-up path.
        from longhist.featurestore.errors import IncompletePublicationError, RedisUnavailableError, StoreError
        from longhist.model.manifest import ModelError

        if not isinstance(error, JobError | ModelError | OSError | StoreError):
            raise
        # A ModelError may be one node's fault: no GPU, or too little free memory on it.
        transient = TransientError | ModelError | OSError | RedisUnavailableError | IncompletePublicationError
        print_error(str(error), transient=isinstance(error, transient))
        sys.exit(getattr(error, "exit_code", 1))

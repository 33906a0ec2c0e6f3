"""Commands that start a project, and run it on one machine."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import command

if TYPE_CHECKING:
    from longhist.jobs.config import Config

DAGS = (
    "daily",
    "weekly",
    "click",
    "retrain",
    "status",
    "backfill",
    "promote",
    "rollback",
    "retire",
    "forget",
    "recover",
)


@command(needs_config=False)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--from", "log", metavar="FILE", help="Draft the config from the columns of this log.")
def init(folder: Path, log: str | None) -> object:
    """Write longhist.toml and a DAG file for your Airflow. Overwrites nothing."""
    from longhist.jobs.local.init import init

    if log is None:
        return init(folder)
    from longhist.jobs.ingest.draft import draft_config

    return init(folder, draft_config(log, folder))


@command(needs_config=False)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="longhist-demo")
@click.option("--keep-running", is_flag=True, help="Leave Airflow, Redis and the server up, until Ctrl-C.")
def demo(folder: Path, keep_running: bool) -> object:
    """Run it all on simulated logs, with its own Redis and Airflow, in FOLDER (default: longhist-demo)."""
    from longhist.jobs.local.demo import run_demo
    from longhist.jobs.local.stack import stop_on_signals

    stop_on_signals()
    with run_demo(folder.absolute()) as (stack, report):
        if not keep_running:
            return report
        click.echo(f"{report}\n\n{stack}")
        stack.stay_up()
    return {"stopped": stack.airflow.url}


@command()
def up(config: "Config") -> object:
    """Run Airflow with this config's DAGs on loopback, until Ctrl-C. Starts a Redis too, if none is named."""
    from longhist.jobs.local.stack import local_stack, stop_on_signals

    stop_on_signals()
    with local_stack(config, scheduled=True) as stack:
        stack.watch_clicks()
        click.echo(f"{stack}\nSwitch on the daily, weekly and retrain DAGs in the UI when you want them to run.")
        stack.stay_up()
    return {"stopped": stack.airflow.url}


def form_values(text: str) -> Mapping[str, object]:
    values = json.loads(text)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object.")
    return values


@command()
@click.argument("dag", type=click.Choice(DAGS))
@click.option("--form", type=form_values, metavar="JSON", help="The values of the DAG's form, as a JSON object.")
def run(config: "Config", dag: str, form: Mapping[str, object] | None) -> object:
    """Start Airflow as `up` does, have its scheduler run one DAG to the end, and stop."""
    from longhist.jobs.local.stack import local_stack, stop_on_signals

    stop_on_signals()
    with local_stack(config) as stack:
        return stack.airflow.api.run(f"{config.name}_{dag}", form)

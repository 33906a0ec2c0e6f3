"""The `longhist` command. Every DAG task is one of its subcommands."""

import click

from longhist.jobs.cli import (
    datasets,
    evaluation,
    ingest,
    local,
    operations,
    refresh,
    release,
    serving,
    simulation,
    training,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True})
@click.version_option(package_name="longhist")
def main() -> None:
    """Turn event logs into one cached vector per user."""


for module in (local, simulation, ingest, refresh, training, evaluation, datasets, release, serving, operations):
    for member in vars(module).values():
        if isinstance(member, click.Command):
            main.add_command(member)

"""The command that answers the ranker."""

from typing import TYPE_CHECKING, Any

import click

from longhist.jobs.cli.command import command

if TYPE_CHECKING:
    from longhist.jobs.config import Config


@command()
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs $LONGHIST_SERVE_TOKEN.")
@click.option("--port", type=click.IntRange(1, 65_535), default=8321)
@click.option("--workers", type=click.IntRange(1), default=1, help="Processes: one for each core, or one for a GPU.")
@click.option("--threads", type=click.IntRange(1), default=1, help="Cores that a worker scores one request with.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option(
    "--max-wait",
    type=click.FloatRange(0.001, 3600),
    default=1.0,
    metavar="SECONDS",
    help="Shed a request that would wait longer for its turn.",
)
@click.option("--cache-mb", type=click.IntRange(0), default=256, help="Of returning users' state, in each worker.")
@click.option("--drain", type=click.IntRange(0), default=2, metavar="SECONDS", help="Answer for so long after SIGTERM.")
def serve(config: "Config", host: str, port: int, workers: int, drain: int, **settings: Any) -> object:
    """Score and record over HTTP, with whichever model version is live."""
    from longhist.jobs.serving.serve import serve
    from longhist.jobs.serving.settings import Settings

    serve(config, Settings(config_file=str(config.file), **settings), host, port, workers, drain)
    return {"stopped": f"{host}:{port}"}

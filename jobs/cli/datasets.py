"""Commands that write Parquet files for other programs."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from longhist.jobs.cli.command import DEVICE, command, utc_time
from longhist.jobs.cli.refresh import shard
from longhist.jobs.errors import UsageError

if TYPE_CHECKING:
    from longhist.jobs.config import Config

OUT = click.option("--out", metavar="FILE", required=True, help="A Parquet file: a path or a URI.")


@command(pins=True)
@click.option("--model", metavar="VERSION", required=True)
@click.option("--from", "start", type=utc_time, metavar="TIME", required=True)
@click.option("--to", "end", type=utc_time, metavar="TIME", help="Not included.  [default: the newest impression]")
@OUT
@click.option("--vector-age", metavar="DURATION", help="Such as 7d, for a weekly refresh.  [default: the lag]")
@click.option("--shard", type=shard, metavar="I/N", help="Only this share of the users; I counts from 0.")
@DEVICE
def predict(
    config: "Config",
    model: str,
    start: datetime,
    end: datetime | None,
    out: str,
    vector_age: str | None,
    shard: tuple[int, int] | None,
    device: str | None,
) -> object:
    """Write what the model would have predicted for logged impressions."""
    from longhist.jobs.config.section import parse_duration
    from longhist.jobs.datasets.predict import predict
    from longhist.jobs.storage import absolute
    from longhist.jobs.warehouse import Warehouse

    try:
        age = parse_duration(vector_age) if vector_age else None
    except ValueError as error:
        raise UsageError(f"--vector-age: {error}") from None
    warehouse, out = Warehouse(config), absolute(out)
    return predict(config, warehouse, model, start, end, out, vector_age=age, shard=shard or (0, 1), device=device)


@command(pins=True)
@click.option("--model", metavar="VERSION", required=True)
@click.option("--at", metavar="FILE", help="Parquet or CSV, with `user` and `timestamp`: the vectors as served then.")
@OUT
@DEVICE
def vectors(config: "Config", model: str, at: str | None, out: str, device: str | None) -> object:
    """Write a model version's vectors."""
    from longhist.jobs.storage import absolute
    from longhist.jobs.warehouse import Warehouse

    if at is None:
        from longhist.jobs.datasets.vectors import current_vectors

        return current_vectors(Warehouse(config), model, absolute(out))
    from longhist.jobs.datasets.vectors_at import vectors_at

    return vectors_at(config, Warehouse(config), model, absolute(at), absolute(out), device)


@command(pins=True)
@click.option("--cutoff", type=utc_time, metavar="TIME", help="ISO 8601.  [default: every merged event]")
@OUT
def histories(config: "Config", cutoff: datetime | None, out: str) -> object:
    """Write every user's events, without repeats and with their clicks."""
    from longhist.jobs.datasets.histories import histories
    from longhist.jobs.storage import absolute
    from longhist.jobs.warehouse import Warehouse

    return histories(Warehouse(config), cutoff, absolute(out))

"""The feature store beside Feast, on one Redis: `publish`, memory, `get`, and `get_many` of 100.

`publish` reads its vectors from the Delta table and checks that Redis holds them all; Feast is handed a data frame.
The limits are timed too: Redis's one thread for a write, and a bare GET for a read. So is `recent_events = true`.
Feast pins other versions of our libraries, so it runs from an environment of its own:

    python -m venv build/feast && build/feast/bin/pip install 'feast[redis,glide]'
"""

import json
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import numpy as np
import pyarrow as pa
import redis
from deliveries import DAY, configure, deliver

from longhist.featurestore import VectorStore
from longhist.jobs.config import Config, load_config
from longhist.jobs.ingest.merge import merge
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.local.servers import local_redis
from longhist.jobs.refresh.publish import publish
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.vectors import VECTOR_CHUNK_ROWS, VECTOR_SCHEMA
from longhist.model.inputs.history import to_micros
from longhist.model.manifest import SIZES, Manifest

PEERS = {
    "feast": {},
    # Faster, at a price that we do not pay: it no longer checks that a write is newer than what it replaces.
    "feast_tuned": {"skip_dedup": True, "client": "glide"},
}


def waits(call: Callable[[Any], object], arguments: Sequence[object]) -> list[float]:
    seconds = []
    for argument in arguments:
        start = time.perf_counter()
        call(argument)
        seconds.append(time.perf_counter() - start)
    return seconds


def encoded_warehouse(folder: Path, url: str, names: list[str]) -> tuple[Config, Warehouse]:
    """One that serves a version of the paper's width, with a random vector for each user."""
    config = load_config(configure(folder, url))
    warehouse, cutoff = Warehouse(config), datetime.now(UTC) - timedelta(days=3)
    (folder / "model").mkdir()
    manifest = Manifest(surfaces={"feed": "ads"}, target_surface="feed", lag=timedelta(days=2), size=SIZES["paper"])
    manifest.write(folder / "model")
    warehouse.rollout.record("promote", warehouse.models.add(folder / "model").model_version)

    vectors = np.random.default_rng(0).standard_normal((len(names), manifest.width)).astype(np.float16)
    same = {"state": "encoded", "cutoff": cutoff, "timelines_version": 1, "written_at": datetime.now(UTC)}
    same |= {"last_event_at": cutoff - timedelta(days=1)}
    columns = {"slot": slots.of(names), "user": names, "fingerprint": np.arange(len(names))}
    columns |= {name: [value] * len(names) for name, value in same.items()} | {"vector": list(map(bytes, vectors))}
    rows = pa.table(columns, VECTOR_SCHEMA).sort_by("slot")
    chunks = (rows.slice(start, VECTOR_CHUNK_ROWS) for start in range(0, len(rows), VECTOR_CHUNK_ROWS))
    warehouse.vectors.table.commit(warehouse.vectors.folder(manifest.model_version).write(chunks))
    return config, warehouse


def redis_usage(server: redis.Redis) -> np.ndarray:
    """CPU seconds, and bytes."""
    info = server.info()
    return np.array([info["used_cpu_user"] + info["used_cpu_sys"], info["used_memory"]])


def timed_publish(server: redis.Redis, config: Config, warehouse: Warehouse) -> dict[str, Any]:
    server.flushall()
    before, start = redis_usage(server), time.perf_counter()
    written = publish(config, warehouse).written
    seconds, (cpu, memory) = time.perf_counter() - start, (redis_usage(server) - before) / written
    return {"writes_per_second": written / seconds, "bytes_per_user": memory, "redis_us_per_write": cpu * 1e6}


def timed_reads(url: str, names: list[str], reads: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    with VectorStore.from_url(url) as store:
        one, hundred = rng.choice(names, reads).tolist(), rng.choice(names, (reads // 10, 100)).tolist()
        return {"get": waits(store.get, one), "get_many": waits(store.get_many, hundred)}


def bare_reads(server: redis.Redis, url: str, reads: int) -> dict[str, float]:
    """The median time to get a value of a record's size and do nothing with it: by redis-py, and by a socket."""
    server.set("bare", bytes(2096))
    reply_bytes = len(b"$2096\r\n\r\n") + 2096
    with socket.create_connection((urlsplit(url).hostname, urlsplit(url).port)) as link:

        def read(command: bytes) -> None:
            link.sendall(command)
            link.recv(reply_bytes, socket.MSG_WAITALL)

        seconds = {"redis_py": waits(server.get, ["bare"] * reads), "socket": waits(read, [b"GET bare\r\n"] * reads)}
    return {f"{name}_get_p50_us": round(statistics.median(each) * 1e6, 1) for name, each in seconds.items()}


def with_recent_events(server: redis.Redis, url: str, names: list[str]) -> dict[str, float]:
    """A first `publish` of users who each have a full window of events."""
    with tempfile.TemporaryDirectory() as folder:
        config, warehouse = encoded_warehouse(Path(folder), url, names)
        events = warehouse.models.manifest(warehouse.rollout.state().served[0]).max_recent_events
        now = to_micros(datetime.now(UTC))
        deliver(warehouse, names, events, now - 30 * DAY, now - DAY, clicked=0.05)
        merge(Spark(config), config, warehouse)
        seeding = config.model_copy(update={"redis": config.redis.model_copy(update={"recent_events": True})})
        figures = timed_publish(server, seeding, warehouse)
    return {"users": len(names), "events_each": events} | {name: round(value) for name, value in figures.items()}


def summary(rounds: list[dict[str, Any]]) -> dict[str, float]:
    figures = {name: statistics.median(one[name] for one in rounds) for name in ("writes_per_second", "bytes_per_user")}
    figures["redis_us_per_write"] = statistics.median(one["redis_us_per_write"] for one in rounds)
    for call in ("get", "get_many"):
        p50, p99 = np.percentile([one[call] for one in rounds], [50, 99]) * 1e6
        figures |= {f"{call}_p50_us": p50, f"{call}_p99_us": p99}
    return {name: round(value, 1) for name, value in figures.items()}


def ratios(longhist: dict[str, float], peer: dict[str, float]) -> dict[str, float]:
    """Above 1, longhist is the better."""
    figures = {
        "writes": longhist["writes_per_second"] / peer["writes_per_second"],
        "memory": peer["bytes_per_user"] / longhist["bytes_per_user"],
        "get": peer["get_p50_us"] / longhist["get_p50_us"],
        "get_many": peer["get_many_p50_us"] / longhist["get_many_p50_us"],
        "get_many_per_user_against_single_reads": 100 * peer["get_p50_us"] / longhist["get_many_p50_us"],
    }
    return {name: round(value, 2) for name, value in figures.items()}


@click.command(help=__doc__)
@click.option("--feast-python", type=click.Path(exists=True), default="build/feast/bin/python")
@click.option("--users", default=50_000)
@click.option("--reads", default=2_000)
@click.option("--rounds", default=3)
def main(feast_python: str, users: int, reads: int, rounds: int) -> None:
    names = [f"puid:{number}" for number in range(users)]
    measured: dict[str, list[dict[str, Any]]] = {name: [] for name in ("longhist", *PEERS)}
    with tempfile.TemporaryDirectory() as folder, local_redis(Path(folder)) as url:
        server, (config, warehouse) = redis.Redis.from_url(url), encoded_warehouse(Path(folder), url, names)
        peer = [feast_python, Path(__file__).with_name("feast_store.py"), *map(str, (urlsplit(url).port, users, reads))]
        for _ in range(rounds):
            measured["longhist"].append(timed_publish(server, config, warehouse) | timed_reads(url, names, reads))
            printed = subprocess.check_output([*peer, *map(json.dumps, PEERS.values())])
            for name, line in zip(PEERS, printed.splitlines()[-len(PEERS) :], strict=True):
                measured[name].append(json.loads(line))
        bare, recent = bare_reads(server, url, reads), with_recent_events(server, url, names[: users // 10])
    figures = {name: summary(results) for name, results in measured.items()}
    against = {f"against_{name}": ratios(figures["longhist"], figures[name]) for name in PEERS}
    limits = {"writes_per_second": round(1e6 / figures["longhist"]["redis_us_per_write"])} | bare
    print(json.dumps({"users": users} | figures | against | {"limits": limits, "with_recent_events": recent}))


if __name__ == "__main__":
    main()

"""The feature store beside Feast, on one Redis: `publish`, memory, `get`, and `get_many` of 100.

`publish` reads its vectors from the Delta table and checks that Redis holds them all; Feast is handed a data frame.
Feast pins other versions of our libraries, so it runs from an environment of its own:

    python -m venv build/feast && build/feast/bin/pip install 'feast[redis,glide]'
"""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import redis

from longhist.featurestore import VectorStore
from longhist.jobs.config import Config, load_config
from longhist.jobs.refresh.publish import publish
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.vectors import VECTOR_CHUNK_ROWS, VECTOR_SCHEMA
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
    (folder / "longhist.toml").write_text(f'[redis]\nurl = "{url}"\n[surfaces]\nfeed = "ads"\n')
    config = load_config(folder / "longhist.toml")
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


def ours(server: redis.Redis, url: str, users: int, reads: int) -> dict[str, Any]:
    rng, names = np.random.default_rng(0), [f"puid:{number}" for number in range(users)]
    with tempfile.TemporaryDirectory() as folder:
        config, warehouse = encoded_warehouse(Path(folder), url, names)
        memory = server.info("memory")["used_memory"]
        start = time.perf_counter()
        written = publish(config, warehouse).written
        figures: dict[str, Any] = {"writes_per_second": written / (time.perf_counter() - start)}
    figures["bytes_per_user"] = (server.info("memory")["used_memory"] - memory) / users

    with VectorStore.from_url(url) as store:
        figures["get"] = waits(store.get, rng.choice(names, reads).tolist())
        figures["get_many"] = waits(store.get_many, rng.choice(names, (reads // 10, 100)).tolist())
    return figures


def summary(rounds: list[dict[str, Any]]) -> dict[str, float]:
    figures = {name: statistics.median(one[name] for one in rounds) for name in ("writes_per_second", "bytes_per_user")}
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
@click.option("--reads", default=3_000)
@click.option("--rounds", default=3)
def main(feast_python: str, users: int, reads: int, rounds: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    measured: dict[str, list[dict[str, Any]]] = {name: [] for name in ("longhist", *PEERS)}
    start_redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    peer = [feast_python, str(Path(__file__).with_name("feast_store.py")), *map(str, (port, users, reads))]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(start_redis, cwd=folder, stdout=sys.stderr) as child:
        try:
            server = redis.Redis("127.0.0.1", port)
            for _ in range(rounds):
                server.flushall()
                measured["longhist"].append(ours(server, f"redis://127.0.0.1:{port}", users, reads))
                for name, options in PEERS.items():
                    server.flushall()
                    printed = subprocess.check_output([*peer, json.dumps(options)])
                    measured[name].append(json.loads(printed.splitlines()[-1]))
        finally:
            child.kill()
    figures = {name: summary(results) for name, results in measured.items()}
    against = {f"against_{name}": ratios(figures["longhist"], figures[name]) for name in PEERS}
    print(json.dumps({"users": users} | figures | against))


if __name__ == "__main__":
    main()

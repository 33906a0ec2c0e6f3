"""`longhist serve` under wrk, with one worker on one thread, for each model size.

Every request reads a vector and 200 events from a real Redis, and scores 500 candidates by id. A *first* request finds
nothing in the cache of keys and values; a *returning* one comes a page view after the user's last. Latency is measured
with one connection, and requests a second with eight. The same requests to a `Scorer` in this process tell what HTTP
and Redis add.

Weights are random, which does not change the work done. It needs wrk on the PATH.
"""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np
import psutil
import torch
from requests_to_score import Visits, made_up_visits, manifest_of

from longhist.featurestore import VectorStore, digest
from longhist.featurestore.events import pack_seed
from longhist.featurestore.seeding import Progress
from longhist.jobs.config import Config, load_config
from longhist.jobs.local.child_process import LONGHIST
from longhist.jobs.local.servers import free_port, is_listening, local_redis, serve, wait_until
from longhist.jobs.redis_connection import announce, connect
from longhist.jobs.warehouse import Warehouse
from longhist.model import Scorer, weights
from longhist.model.inputs.history import EVENT_SCHEMA, to_micros
from longhist.model.manifest import SIZES, Manifest
from longhist.model.network import Model

WRK_SCRIPT = """
local bodies, sent = {}, 0
for line in io.lines("bodies.jsonl") do bodies[#bodies + 1] = line end
function request()
  sent = sent + 1
  return wrk.format("POST", "/v1/score", {["Content-Type"] = "application/json"}, bodies[sent % #bodies + 1])
end
function done(summary, latency)
  local errors = summary.errors
  print(string.format("RESULT %d %d %d %d %d", summary.requests, summary.duration, latency:percentile(50),
    latency:percentile(99), errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


def deploy(folder: Path, redis_url: str, manifest: Manifest, visits: Visits) -> Config:
    """What `promote` would leave, without encoding anyone."""
    surfaces = "".join(f'{name} = "{kind}"\n' for name, kind in manifest.surfaces.items())
    redis = f'[redis]\nurl = "{redis_url}?socket_timeout=30"\nrecent_events = true\n'
    (folder / "longhist.toml").write_text(f"[surfaces]\n{surfaces}{redis}")
    config = load_config(folder / "longhist.toml")
    warehouse, version, users = Warehouse(config), manifest.model_version, list(map(digest, visits.events))
    weights.save(Model(manifest), manifest, folder / "model")
    warehouse.models.add(folder / "model")
    warehouse.exports.add(folder / "model")
    warehouse.rollout.record("promote", version)
    with connect(config, warehouse) as writer:
        announce(writer, warehouse)
        with writer.begin(version) as publication:
            cutoff = to_micros(datetime.now(UTC) - manifest.lag - timedelta(hours=1))
            vectors = np.random.default_rng(0).standard_normal((len(users), manifest.width))
            publication.write(users, vectors, cutoff=cutoff, timelines_version=0, last_event_at=0, fingerprint=0)
            publication.complete()
        columns = [
            {name: [e.get(name) for e in seed] for name in EVENT_SCHEMA.names} for seed in visits.events.values()
        ]
        seeding = writer.recent.begin((0, 1), manifest.max_recent_events, manifest.surfaces)
        seeding.write({user: pack_seed(seed, 0) for user, seed in zip(users, columns, strict=True)}, {})
        seeding.finish(Progress(0, "", 0, seeding.began_at))
    return config


@contextlib.contextmanager
def running(folder: Path, cache_mb: int, body: str) -> Iterator[tuple[str, psutil.Process]]:
    port = free_port()
    options = ["--port", str(port), "--device", "cpu", "--cache-mb", str(cache_mb), "--max-wait", "60", "--drain", "0"]
    with serve("serve", [*LONGHIST, "serve", "--config", str(folder / "longhist.toml"), *options], folder) as server:
        wait_until(lambda: is_listening(port), [server], "serve")
        url = f"http://127.0.0.1:{port}"
        assert httpx.post(f"{url}/v1/score", json=json.loads(body), timeout=60).json()["unavailable"] == []
        yield url, psutil.Process(server.process.pid)


def under_wrk(folder: Path, url: str, server: psutil.Process, connections: int, seconds: int) -> dict[str, float]:
    before = sum(server.cpu_times()[:2])
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s", "-s", "score.lua", url]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    requests, micros, p50, p99, errors = map(int, re.findall(r"RESULT (.*)", printed)[0].split())
    assert not errors, printed
    cpu = (sum(server.cpu_times()[:2]) - before) / requests
    return {"p50_ms": p50 / 1e3, "p99_ms": p99 / 1e3, "per_second": requests / micros * 1e6, "cpu_ms": cpu * 1e3}


def in_process(config: Config, cache_mb: int, visits: Visits, seconds: int) -> dict[str, float]:
    scorer = Scorer.load(config.file.parent / "model", cache_bytes=cache_mb << 20)
    candidates, waits, cpu = scorer.embed([{"item_id": ad["item_id"]} for ad in visits.ads]), [], []
    with VectorStore.from_url(config.redis.url.get_secret_value()) as store:
        for user, context in visits.requests:
            found, events = store.get_with_recent(user)
            start, start_cpu = time.perf_counter(), time.process_time()
            scorer.score(found, events, context, candidates)
            waits.append(time.perf_counter() - start)
            cpu.append(time.process_time() - start_cpu)
            if sum(waits) > seconds:
                break
    return {"p50_ms": float(np.median(waits)) * 1e3, "cpu_ms": float(np.median(cpu)) * 1e3}


def measure(folder: Path, size: str, visits: Visits, seconds: int) -> Iterator[dict[str, Any]]:
    ids = [ad["item_id"] for ad in visits.ads]
    bodies = [json.dumps({"user": user, "context": context, "candidates": ids}) for user, context in visits.requests]
    (folder / "bodies.jsonl").write_text("\n".join(bodies))
    (folder / "score.lua").write_text(WRK_SCRIPT)
    with local_redis(folder) as redis_url:
        config = deploy(folder, redis_url, manifest_of(replace(SIZES[size], offline_layers=1)), visits)
        for case, cache_mb in (("first", 0), ("returning", 256)):
            with running(folder, cache_mb, bodies[0]) as (url, server):
                under_wrk(folder, url, server, 1, 1)
                alone, loaded = (under_wrk(folder, url, server, connections, seconds) for connections in (1, 8))
            direct = in_process(config, cache_mb, visits, seconds)
            figures = alone | {"per_second": loaded["per_second"], "scorer_p50_ms": direct["p50_ms"]}
            figures |= {"scorer_cpu_ms": direct["cpu_ms"], "added_p50_ms": alone["p50_ms"] - direct["p50_ms"]}
            yield {"size": size, "request": case} | {name: round(value, 1) for name, value in figures.items()}


@click.command(help=__doc__)
@click.argument("sizes", nargs=-1, type=click.Choice(list(SIZES)))
@click.option("--candidates", default=500)
@click.option("--seconds", default=4, help="How long each measurement lasts.")
def main(sizes: tuple[str, ...], candidates: int, seconds: int) -> None:
    torch.set_num_threads(1)
    visits = made_up_visits(candidates)
    for size in sizes or SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for figures in measure(Path(folder), size, visits, seconds):
                print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()

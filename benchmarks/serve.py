"""`longhist serve` under wrk, with one worker on one thread, for each model size.

Every request reads a vector and 200 events from a real Redis, and scores 500 candidates by id. A *first* request finds
nothing in the cache of keys and values; a *returning* one comes a page view after the user's last. Latency is measured
with one connection, and requests a second with eight. What HTTP and Redis add is each request's latency less its own
time in `Scorer`, which its reply gives in `Server-Timing`: so the model's noise is no part of that median.

Weights are random, which does not change the work done. It needs wrk on the PATH.
"""

import contextlib
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np
from requests_to_score import Visits, made_up_visits, model_of

from longhist.featurestore import digest
from longhist.featurestore.events import pack_seed
from longhist.featurestore.seeding import Progress
from longhist.jobs.config import load_config
from longhist.jobs.local.child_process import LONGHIST
from longhist.jobs.local.servers import free_port, is_listening, local_redis, serve, wait_until
from longhist.jobs.redis_connection import announce, connect
from longhist.jobs.warehouse import Warehouse
from longhist.model import weights
from longhist.model.inputs.history import EVENT_SCHEMA, to_micros
from longhist.model.manifest import SIZES
from longhist.model.network import Model

WRK_SCRIPT = """
local ffi = require("ffi")
ffi.cdef("int clock_gettime(int, long*);")
local clock, MONOTONIC = ffi.new("long[2]"), 1
local function now_ms()
  ffi.C.clock_gettime(MONOTONIC, clock)
  return tonumber(clock[0]) * 1e3 + tonumber(clock[1]) / 1e6
end

local bodies, sent, sent_at = {}, 0, 0
for line in io.lines("bodies.jsonl") do bodies[#bodies + 1] = line end
function request()
  sent = sent + 1
  local text = wrk.format("POST", "/v1/score", {["Content-Type"] = "application/json"}, bodies[sent % #bodies + 1])
  sent_at = now_ms()
  return text
end
added = {} -- meaningful with one connection, where a reply is to the last request
function response(_, headers)
  added[#added + 1] = now_ms() - sent_at - tonumber(headers["server-timing"]:match("dur=(.*)"))
end

local only_thread
function setup(thread) only_thread = thread end
function done(summary, latency)
  local errors, added = summary.errors, only_thread:get("added")
  table.sort(added)
  print("RESULT", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    added[math.ceil(#added / 2)], errors.connect + errors.read + errors.write + errors.status + errors.timeout)
end
"""


def deploy(folder: Path, redis_url: str, model: Model, visits: Visits) -> None:
    """What `promote` would leave, without encoding anyone."""
    manifest = model.manifest
    surfaces = "".join(f'{name} = "{kind}"\n' for name, kind in manifest.surfaces.items())
    redis = f'[redis]\nurl = "{redis_url}?socket_timeout=30"\nrecent_events = true\n'
    (folder / "longhist.toml").write_text(f"[surfaces]\n{surfaces}{redis}")
    config = load_config(folder / "longhist.toml")
    warehouse, version, users = Warehouse(config), manifest.model_version, list(map(digest, visits.events))
    weights.save(model, manifest, folder / "model")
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


@contextlib.contextmanager
def running(folder: Path, cache_mb: int, body: str) -> Iterator[str]:
    port = free_port()
    options = ["--port", str(port), "--device", "cpu", "--cache-mb", str(cache_mb), "--max-wait", "60", "--drain", "0"]
    with serve("serve", [*LONGHIST, "serve", "--config", str(folder / "longhist.toml"), *options], folder) as server:
        wait_until(lambda: is_listening(port), [server], "serve")
        url = f"http://127.0.0.1:{port}"
        assert httpx.post(f"{url}/v1/score", json=json.loads(body), timeout=60).json()["unavailable"] == []
        yield url


def under_wrk(folder: Path, url: str, connections: int, seconds: int) -> dict[str, float]:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s", "-s", "score.lua", url]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    per_second, p50, p99, added, errors = map(float, re.findall(r"RESULT(.*)", printed)[0].split())
    assert not errors, printed
    return {"p50_ms": p50, "p99_ms": p99, "per_second": per_second, "http_and_redis_p50_ms": added}


def measure(folder: Path, size: str, visits: Visits, seconds: int) -> Iterator[dict[str, Any]]:
    ids = [ad["item_id"] for ad in visits.ads]
    bodies = [json.dumps({"user": user, "context": context, "candidates": ids}) for user, context in visits.requests]
    (folder / "bodies.jsonl").write_text("\n".join(bodies))
    (folder / "score.lua").write_text(WRK_SCRIPT)
    with local_redis(folder) as redis_url:
        deploy(folder, redis_url, model_of(replace(SIZES[size], offline_layers=0), visits), visits)
        for case, cache_mb in (("first", 0), ("returning", 256)):
            with running(folder, cache_mb, bodies[0]) as url:
                alone, loaded = under_wrk(folder, url, 1, seconds), under_wrk(folder, url, 8, seconds // 2)
            figures = alone | {"per_second": loaded["per_second"]}
            yield {"size": size, "request": case} | {name: round(value, 2) for name, value in figures.items()}


@click.command(help=__doc__)
@click.argument("sizes", nargs=-1, type=click.Choice(list(SIZES)))
@click.option("--candidates", default=500)
@click.option("--seconds", default=4, type=click.IntRange(2), help="Of each measurement of latency. Load gets half.")
def main(sizes: tuple[str, ...], candidates: int, seconds: int) -> None:
    visits = made_up_visits(candidates)
    for size in sizes or SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for figures in measure(Path(folder), size, visits, seconds):
                print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()

"""The peer of store.py: Feast on Redis, with 1,024 fp16 values as one bytes feature. Needs feast[redis,glide].

    python feast_store.py PORT USERS READS OPTIONS...

It empties the Redis at that port of 127.0.0.1, and prints a line for each OPTIONS, which is JSON for Feast's store.
"""

import json
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import redis
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.types import Bytes, String

port, users, reads = map(int, sys.argv[1:4])
server = redis.Redis("127.0.0.1", port)


def redis_usage() -> np.ndarray:
    info = server.info()
    return np.array([info["used_cpu_user"] + info["used_cpu_sys"], info["used_memory"]])


def measure(folder: str, options: dict[str, object]) -> dict[str, object]:
    server.flushall()
    rng = np.random.default_rng(0)
    config = RepoConfig(
        project="p",
        provider="local",
        registry=f"{folder}/registry.db",
        online_store={"type": "redis", "connection_string": f"127.0.0.1:{port}", **options},
        entity_key_serialization_version=3,
    )
    store = FeatureStore(config=config)
    user = Entity(name="user", join_keys=["user"], value_type=ValueType.STRING)
    view = FeatureView(
        name="history",
        entities=[user],
        ttl=timedelta(days=28),
        schema=[Field(name="user", dtype=String), Field(name="vector", dtype=Bytes)],
        source=FileSource(path=f"{folder}/unused.parquet", timestamp_field="cutoff"),
    )
    store.apply([user, view])
    rows = pd.DataFrame(
        {
            "user": [f"puid:{n}" for n in range(users)],
            "vector": [row.tobytes() for row in rng.standard_normal((users, 1024)).astype(np.float16)],
            "cutoff": datetime.now(UTC) - timedelta(days=2),
        }
    )

    before, start = redis_usage(), time.perf_counter()
    store.write_to_online_store("history", rows)
    writes_per_second = users / (time.perf_counter() - start)
    cpu, memory = (redis_usage() - before) / users

    def waits(batches: list[list[str]]) -> list[float]:
        seconds = []
        for names in batches:
            start = time.perf_counter()
            found = store.get_online_features(["history:vector"], [{"user": name} for name in names]).to_dict()
            for vector in found["vector"]:
                np.frombuffer(vector, np.float16).astype(np.float32)
            seconds.append(time.perf_counter() - start)
        return seconds

    one = waits(rng.choice(rows.user, (reads, 1)).tolist())
    hundred = waits(rng.choice(rows.user, (reads // 10, 100)).tolist())
    figures = {"writes_per_second": writes_per_second, "bytes_per_user": memory, "redis_us_per_write": cpu * 1e6}
    return figures | {"get": one, "get_many": hundred}


results = []
for given in sys.argv[4:]:
    with tempfile.TemporaryDirectory() as scratch:
        results.append(measure(scratch, json.loads(given)))
print("\n".join(map(json.dumps, results)))  # last, after whatever Feast has printed

"""Seconds from `notify_click` to a newer vector in Redis, through a real Airflow, beside the bare command's."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from longhist.featurestore import VectorStore
from longhist.jobs.config import load_config
from longhist.jobs.local.child_process import LONGHIST
from longhist.jobs.local.servers import local_redis
from longhist.jobs.local.stack import local_stack
from longhist.jobs.simulation import simulate

POLL_SECONDS = 0.05
PATIENCE_SECONDS = 120


def longhist(*arguments: str) -> dict:
    return json.loads(subprocess.run([*LONGHIST, *arguments, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def latencies(store: VectorStore, users: list[str], arrivals: np.ndarray, lag) -> list[float]:
    """Each user clicks once, at their arrival, and waits for a vector whose cutoff was taken after that."""
    due, waiting, waits = list(zip(arrivals, users, strict=True)), {}, []
    start = time.monotonic()
    while due or waiting:
        while due and time.monotonic() - start >= due[0][0]:
            user = due.pop(0)[1]
            waiting[user] = datetime.now(UTC)
            store.notify_click(user)
        for user, found in zip(list(waiting), store.get_many(list(waiting)), strict=True):
            if found.cutoff + lag >= waiting[user]:
                waits.append((datetime.now(UTC) - waiting.pop(user)).total_seconds())
        if time.monotonic() - start > arrivals[-1] + PATIENCE_SECONDS:
            raise SystemExit(f"{len(waiting)} users were never refreshed.")
        time.sleep(POLL_SECONDS)
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=75, help="over which the clicks arrive")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, local_redis(Path(name)) as url:
        folder, count = Path(name), 2 * options.clicks
        made = simulate(folder, users=count, days=14, mean_events=600, accounts=1, file_format="parquet")
        (folder / "longhist.toml").write_text(f'{made.config}\n[model]\nsize = "tiny"\n')
        os.environ.update(LONGHIST_CONFIG=str(folder / "longhist.toml"), LONGHIST_REDIS_URL=url)
        config, store = load_config(), VectorStore.from_url(url, timeout=10)
        longhist("ingest")
        longhist("merge")
        # Vectors from a week ago, so that a click finds new events to encode.
        week_ago = made.start + (made.end - made.start) / 2
        longhist("promote", longhist("train", "--untrained")["model_version"], "--force", f"--cutoff={week_ago}")
        everyone = [f"puid:{number + 1}" for number in range(count)]
        first, second, *users = [user for user in everyone if store.get(user)][: options.clicks + 2]

        store.notify_click(first)
        start = time.monotonic()
        longhist("refresh", "--clicks")
        command_seconds = time.monotonic() - start

        with local_stack(config) as stack:
            stack.watch_clicks()
            latencies(store, [second], np.zeros(1), config.model.lag)  # until the trigger has started
            arrivals = np.sort(np.random.default_rng(0).uniform(0, options.seconds, len(users)))
            waits = latencies(store, users, arrivals, config.model.lag)
            runs = len(stack.airflow.api.runs("longhist_click")) - 1
    figures = dict(zip(("median_s", "p95_s", "max_s"), np.percentile(waits, [50, 95, 100]).round(1), strict=True))
    print(json.dumps({"clicks": len(waits), "runs": runs, **figures, "command_alone_s": round(command_seconds, 1)}))


if __name__ == "__main__":
    main()

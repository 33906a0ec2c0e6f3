"""A day of simulated traffic through `serve`, against what `predict` makes of the same day's logs afterwards.

`predict` reads a vector that is exactly as old as the lag, where Redis has the last one published. So that the two are
the same vector, the events of the day one lag earlier are moved into the second at which this day's refresh happens.
"""

import contextlib
import itertools
import json
import random
import shutil
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet as pq
import pytest
from http_server import HttpServer
from processes import eventually
from project import Project

from longhist.jobs.simulation import simulate

DAY, LAG = timedelta(days=1), timedelta(days=2)
START = datetime(2026, 3, 1, tzinfo=UTC)
REFRESH_AT, PROMOTE_AT = START + timedelta(hours=8), START + timedelta(hours=14)
CONTEXT_COLUMNS = ("timestamp", "surface", "request_id", "query", "page", "device", "context_features")
ITEM_COLUMNS = ("item_id", "text", "item_features")
TARGET = "search_ads"


def simulated_rows(folder, users, days, mean_events):
    """Events and clicks in order of time, with the logs' own repeats. A third of the clicks come hours late."""
    made = simulate(folder, users=users, days=days, mean_events=mean_events, end=START + DAY, file_format="parquet")
    rows = [row for log in ("events", "clicks") for row in pq.read_table(folder / "logs" / log).to_pylist()]
    for row in rows:
        if "impression_id" in row:
            row["timestamp"] += timedelta(hours=random.Random(row["impression_id"]).choice([0, 0, 5]))
        if START - LAG <= row["timestamp"] < START + DAY - LAG:
            row["timestamp"] = REFRESH_AT - LAG + (row["timestamp"] - (START - LAG)) / 86_400
    return sorted(rows, key=lambda row: row["timestamp"]), made.config.partition("[sources")[0]


def user_of(row):
    return f"puid:{row['puid']}" if row["puid"] else f"uniq:{row['uniq_id']}"


def plain(row, names=None):
    return {name: row[name].isoformat() if name == "timestamp" else row[name] for name in names or row}


def deliver(project, name, rows):
    project.put(name, "".join(json.dumps(plain(row)) + "\n" for row in rows))


@contextlib.contextmanager
def steady_traffic(server):
    """Requests go on while a command runs, and none may fail or miss an input."""
    done = threading.Event()

    def ask():
        while not done.wait(0.1):
            assert server.post("score", user="puid:1", context={}, candidates=["ad"])["unavailable"] == []

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield
        finally:
            done.set()
        asking.result()


@pytest.mark.parametrize(
    ("users", "days", "mean_events", "training", "tolerance"),
    [(16, 10, 500, ["--untrained"], 2e-5), pytest.param(60, 24, 600, [], 0.002, marks=pytest.mark.slow)],
    ids=["small", "trained"],
)
def test_replayed_day_scores_as_predict_does(tmp_path, redis_url, spark, users, days, mean_events, training, tolerance):
    rows, surfaces = simulated_rows(tmp_path / "simulated", users, days, mean_events)
    today = [row for row in rows if START <= row["timestamp"] < START + DAY]
    shown = {row["event_id"]: row for row in today if row.get("surface") == TARGET}
    requests = sorted({(row["timestamp"], user_of(row)) for row in shown.values()})
    forgotten = statistics.mode(user for _, user in requests)
    forget_at = statistics.median_high(time for time, user in requests if user == forgotten)

    project = Project(tmp_path / "project", redis_url)
    project.file.write_text(
        f'{surfaces}[sources.log]\npath = "logs"\n[model]\nsize = "tiny"\ntarget_surface = "{TARGET}"\n'
        f'[redis]\nurl = "{redis_url}?socket_timeout=60"\nrecent_events = true\n'
    )
    deliver(project, "before.jsonl", [row for row in rows if row["timestamp"] < START])
    project.load()
    old = project.run("train", *training)["model_version"]
    new = project.run("train", *training, *([] if training else ["--until", (START - DAY).isoformat()]))[
        "model_version"
    ]
    hindsight = Project(tmp_path / "hindsight", redis_url)
    shutil.copytree(project.folder, hindsight.folder, dirs_exist_ok=True)
    project.run("promote", old, "--force", "--cutoff", (START - LAG).isoformat())

    def refresh():
        # The logs are behind, and have gaps.
        deliver(project, "morning.jsonl", [row for row in today if row["timestamp"] < REFRESH_AT - DAY / 24][::2])
        assert project.run("refresh", "--full", "--cutoff", (START + DAY - LAG).isoformat())["encoded"]

    def promote():
        project.run("promote", new, "--force", "--cutoff", (START + DAY - LAG).isoformat())
        eventually(lambda: server.live() == new)

    due = sorted([(REFRESH_AT, refresh), (forget_at, lambda: project.run("forget", forgotten)), (PROMOTE_AT, promote)])
    served, without_events, sent, chance = {}, {}, [], random.Random(0)
    with HttpServer(project) as server:
        for (time, user), group in itertools.groupby(today, lambda row: (row["timestamp"], user_of(row))):
            while due and due[0][0] <= time:
                with steady_traffic(server):
                    due.pop(0)[1]()
            events = list(group)
            if ads := [row for row in events if row.get("surface") == TARGET]:
                request = {"user": user, "context": plain(ads[0], CONTEXT_COLUMNS)}
                request["candidates"] = [plain(ad, ITEM_COLUMNS) for ad in ads]
                reply, names = server.post("score", **request), [ad["event_id"] for ad in ads]
                assert reply["unavailable"] == []
                served |= {
                    (reply["model_version"], name): score for name, score in zip(names, reply["scores"], strict=True)
                }
                without_events[reply["model_version"], names[0]] = server.post("score", **request, recent_events=[])[
                    "scores"
                ][0]
            sent.append({"user": user, "events": list(map(plain, events))})
            for again in (sent[-1], *([chance.choice(sent)] if chance.random() < 0.3 else [])):
                server.post("events", **again)

    # An erasure is made now, and so covers all of the replayed day: from then on that user is new at every request.
    def in_hindsight(row):
        erased = user_of(row) == forgotten and row["timestamp"] >= forget_at
        return row | {"puid": f"new at {row['timestamp']}"} if erased else row

    deliver(hindsight, "today.jsonl", map(in_hindsight, today))
    hindsight.load()
    predicted = {}
    for version in (old, new):
        hindsight.run("predict", "--model", version, "--from", START.isoformat(), "--out", tmp_path / "out.parquet")
        found = pq.read_table(tmp_path / "out.parquet").to_pylist()
        predicted |= {(version, row["event_id"]): row["prediction"] for row in found}

    assert {name for _, name in served} == set(shown)
    assert {version for version, _ in served} == {old, new}
    worst = max(abs(score - predicted[key]) for key, score in served.items())
    print(f"{len(sent)} calls to record, {len(served)} scores, at most {worst:.1e} from predict's")
    assert worst <= tolerance
    assert np.median([abs(score - predicted[key]) for key, score in without_events.items()]) > tolerance

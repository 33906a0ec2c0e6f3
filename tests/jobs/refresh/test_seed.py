"""Recent events, from the logs to the ranker."""

import pytest
from project import crowd, day, event

from longhist.featurestore import RecentEventsUnavailableError
from longhist.jobs.config import load_config
from longhist.jobs.errors import JobError
from longhist.jobs.redis_connection import connect
from longhist.jobs.refresh.seed import bytes_needed, seed_recent_events

ON = "recent_events = true"


def items(project, user):
    return [(row.get("item_id") or row["impression_id"], "clicked_at" in row) for row in project.store.recent(user)]


def seed(project, *shard):
    config = load_config(project.file)
    with connect(config, project.warehouse) as writer:
        return seed_recent_events(config, project.warehouse, writer, *shard)


def test_recent_events_follow_the_logs_a_backfill_and_an_erasure(project):
    project.configure(redis=ON)
    long = [event("long", number / 100, f"i{number}") for number in range(230)]
    project.log("1.csv", [*long, event("a", 1, "first"), event("a", 9, "inside the lag"), event("gone", 1, "x")])
    project.load()
    project.serve("--cutoff", day(5))
    assert items(project, "puid:long") == [(f"i{number}", False) for number in range(30, 230)]
    assert items(project, "puid:a") == [("first", False), ("inside the lag", False)]
    assert seed(project) == 0

    shown = [
        event("a", 10, "named", event_id="e1"),
        event("a", 10.1, "unnamed"),
        event("a", 10.2, "late", event_id="e2"),
    ]
    clicks = [{"timestamp": day(10.3), "puid": "a", "impression_id": name} for name in ("e1", "e2")]
    project.store.record("puid:a", [event("a", 7, "never logged"), event("a", 9.5, "not yet logged"), *shown, *clicks])
    project.log("2.csv", [*shown, clicks[0], event("only", 10, "withdrawn")])
    project.load()
    assert seed(project) == 2
    logged = [("first", False), ("inside the lag", False), ("named", True), ("unnamed", False), ("late", False)]
    live = [("not yet logged", False), ("e2", False)]
    assert items(project, "puid:a") == logged + live

    project.log("2.csv", [shown[0] | {"item_id": "corrected"}])
    project.run("backfill", "--from", day(10)[:10], "--to", day(10)[:10])
    project.run("publish")
    assert items(project, "puid:a") == [*logged[:2], ("corrected", False), *live]
    assert items(project, "puid:only") == []

    project.run("forget", "puid:gone")
    assert items(project, "puid:gone") == []
    project.redis.flushall()
    project.run("publish")
    assert project.store.record("puid:gone", [event("gone", 1, "x")]) == 0
    assert (len(items(project, "puid:long")), items(project, "puid:gone")) == (200, [])

    project.configure()
    project.run("publish")
    assert project.redis.keys("*:_*") == []


def test_shards_seed_everyone_between_them_in_about_the_room_that_was_foreseen(project):
    project.log("1.csv", [*crowd(300, 40), event("newest", 9)])
    project.load()
    version = project.serve()
    project.configure(redis=ON)
    config, client = load_config(project.file), project.redis
    with connect(config, project.warehouse) as writer:
        foreseen = bytes_needed(config, project.warehouse, writer, [project.warehouse.models.manifest(version)])

    client.config_set("maxmemory", client.info("memory")["used_memory"] + foreseen // 2)
    try:
        with pytest.raises(JobError, match="recent events need"):
            seed(project)
    finally:
        client.config_set("maxmemory", 0)

    first = seed(project, (0, 2))
    with pytest.raises(RecentEventsUnavailableError):
        project.store.recent("puid:u0")
    assert 0 < first == 301 - seed(project, (1, 2)) < 301
    assert len(project.store.recent("puid:u0")) == 40
    used = sum(map(client.memory_usage, client.keys("*:_seed:" + "?" * 32)))
    assert used <= foreseen <= 1.5 * used

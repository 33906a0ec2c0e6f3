"""Recent events, from the logs to the ranker."""

import json
from dataclasses import replace

import pytest
from made_up_events import manifest_of
from processes import eventually
from project import crowd, day, event
from redis_servers import Server

from longhist.featurestore import RecentEventsUnavailableError
from longhist.jobs.config import load_config
from longhist.jobs.errors import JobError
from longhist.jobs.redis_connection import connect
from longhist.jobs.refresh.seed import bytes_needed, seed_recent_events
from longhist.model import weights
from longhist.model.network import Model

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


def test_seed_leaves_out_the_embeddings_that_the_scorer_has_in_its_catalog(project):
    project.configure('[sources.log]\npath = "logs"\ncatalog = { path = "items.jsonl" }', redis=ON)
    (project.folder / "items.jsonl").write_text('{"item_id": "listed", "text_embedding": [1, 0.1]}\n')
    own = {"text_embedding": [0.5, 1]}
    rows = [event("a", 1, "listed"), event("a", 2, "listed", **own), event("a", 3, "other", **own), event("a", 4)]
    project.put("1.jsonl", "\n".join(map(json.dumps, rows)))
    project.load()
    manifest = replace(manifest_of(text_width=2), surfaces=load_config(project.file).surfaces)
    weights.save(Model(manifest), manifest, project.folder / "model")
    project.run("promote", project.warehouse.models.add(project.folder / "model").model_version, "--force")
    assert [row.get("text_embedding") for row in project.store.recent("puid:a")] == [None, [0.5, 1], [0.5, 1], None]


def test_everyone_is_seeded_again_after_an_eviction(project, tmp_path):
    server = Server(tmp_path)
    try:
        project.redis_url = server.url
        project.configure(redis=ON)
        project.log("1.csv", crowd(3))
        project.load()
        project.serve()
        server.client.set("another's", "x" * 500_000, ex=60)  # the first to go, by its short expiry
        limit = server.client.info("memory")["used_memory"] - 100_000
        server.client.config_set("maxmemory-policy", "volatile-ttl", "maxmemory", limit)
        eventually(lambda: server.client.info("stats")["evicted_keys"])
        server.client.config_set("maxmemory", 0)
        assert [seed(project), seed(project)] == [3, 0]
    finally:
        server.kill()

import asyncio
import json
import re
import struct
import zlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from published import CUTOFF, DAY, USERS, publish, serving, vector_of
from redis_servers import Cluster, SentinelGroup

from longhist.featurestore import (
    AsyncVectorStore,
    DamagedRecordError,
    IncompletePublicationError,
    RecentEventsUnavailableError,
    VectorStore,
    VersionUnavailableError,
    digest,
)
from longhist.featurestore.events import pack_seed
from longhist.featurestore.seeding import Progress

USER = USERS[0]
DOCUMENTED_USERS = re.findall(r"^user .*", (Path(__file__).parents[2] / "docs/redis.md").read_text(), re.MULTILINE)


def seen(micros, **more):
    return {"timestamp": CUTOFF + micros, "surface": "feed"} | more


def seed_of(times, version):
    return pack_seed({"timestamp": [CUTOFF + time for time in times], "surface": ["feed"] * len(times)}, version)


def seed(writer, times=(1, 2), *, users=(USER,), version=1, everyone=1, shard=(0, 1), superseded=None):
    seeding = writer.recent.begin(shard, 2, ["feed"])
    written = seeding.write({digest(user): seed_of(times, version) for user in users}, superseded or {})
    seeding.finish(Progress(version, "", everyone, seeding.began_at))
    return written


@pytest.fixture
def writer(writer):
    publish(writer, [USER])
    return writer


def times_of(events):
    return [event["timestamp"] - CUTOFF for event in events]


@pytest.mark.parametrize("topology", ["single", "sentinel", "cluster"])
def test_events_come_with_the_vector_under_the_documented_permissions(start, topology):
    def start_with_users(*settings, **options):
        return start(*settings, *(() if options else DOCUMENTED_USERS), **options)

    url = {"single": lambda start: start(), "sentinel": SentinelGroup, "cluster": Cluster}[topology](
        start_with_users
    ).url
    writer_url, ranker_url = (
        url.replace("://", f"://{user}:{user.upper()}_PASSWORD@") for user in ("writer", "ranker")
    )

    async def use_asyncio():
        async with AsyncVectorStore.from_url(ranker_url, timeout=10) as store:
            assert await store.record(USER, [seen(4), seen(3)]) == 1
            found, events = await store.get_with_recent(USER)
            assert np.array_equal(found.vector, vector_of(USER))
            assert times_of(events) == times_of(await store.recent(USER)) == [1, 2, 3, 4]

    with serving(writer_url) as writer, VectorStore.from_url(ranker_url, timeout=10) as store:
        publish(writer, USERS[:20])
        assert seed(writer, users=USERS[:20]) == 20
        assert store.record(USER, [seen(3)]) == 1
        asyncio.run(use_asyncio())
        assert store.get_with_recent("puid:new", "v1") == (None, [])

        seeding = writer.recent.begin((0, 1), 2, ["feed"])
        assert seeding.progress().timelines_version == 1
        seed(writer, (2, 3), version=2, superseded={digest(USER): list(seeding.live([digest(USER)])[0])[:1]})
        assert times_of(store.get_with_recent(USER)[1]) == [2, 3, 4]
        writer.erase([digest(USER)], CUTOFF + DAY)
        assert store.get_with_recent(USER) == (None, [])
        writer.recent.switch_off()
        with pytest.raises(RecentEventsUnavailableError):
            store.recent(USERS[1])


def test_vector_and_events_take_one_round_trip_and_so_does_recording(writer, store, raw):
    seed(writer)
    store.get(USER)
    for call in (lambda: store.get_with_recent(USER), lambda: store.record(USER, [seen(3), seen(4)])):
        before = raw.info("stats")["total_reads_processed"]
        call()
        assert raw.info("stats")["total_reads_processed"] - before == 2  # one is INFO's own


def test_unseeded_or_emptied_redis_raises_and_stores_nothing(writer, store, raw):
    for lose in (lambda: None, lambda: (seed(writer), writer.recent.switch_off()), raw.flushall):
        lose()
        for call in (lambda: store.recent(USER), lambda: store.record(USER, [seen(3)])):
            with pytest.raises(RecentEventsUnavailableError, match="recent_events = true"):
                call()
        assert raw.keys("*:_*") == []


def test_events_are_readable_only_once_every_shard_has_finished(writer, store):
    seed(writer, shard=(1, 2))
    assert store.record(USER, [seen(3)]) == 1
    with pytest.raises(RecentEventsUnavailableError):
        store.recent(USER)
    seed(writer, users=[], shard=(0, 2))
    assert times_of(store.recent(USER)) == [1, 2, 3]


def test_seeding_that_lost_a_write_does_not_finish(writer, raw):
    seeding = writer.recent.begin((0, 1), 2, ["feed"])
    seeding.write({digest(USER): seed_of([1], 1)}, {})
    for counter in raw.keys("*:_seed:run-*"):
        raw.set(counter, 0)  # as on a replica that had not caught up
    with pytest.raises(IncompletePublicationError):
        seeding.finish(Progress(1, "", 1, seeding.began_at))
    assert not writer.recent.is_complete()


def test_seeds_only_move_forward_and_one_left_out_of_everyone_is_void(writer, store):
    seed(writer, (5, 6), version=3, everyone=3)
    assert seed(writer, (1, 2), version=2, everyone=2) == 0
    assert times_of(store.recent(USER)) == [5, 6]
    seed(writer, users=[], version=4, everyone=4)
    seed(writer, (1, 2), version=3, everyone=3)
    assert store.recent(USER) == []


def test_erasure_deletes_the_bytes_and_keeps_out_replays_but_not_later_events(writer, store, raw):
    seed(writer)
    store.record(USER, [seen(3, text="secret"), seen(11)])
    writer.erase([digest(USER)], CUTOFF + 10)
    assert seed(writer, version=2) == 0  # a publish that was under way
    assert store.record(USER, [seen(3, text="secret"), *map(seen, range(12, 30))]) == 18
    assert store.record(USER, [seen(10)]) == 0
    (key,) = raw.keys(f"*:_*:{digest(USER).hex()}")
    assert b"secret" not in b"".join(raw.zrange(key, 0, -1))
    assert times_of(store.recent(USER)) == list(range(22, 30))

    seed(writer, (20, 21), version=3)
    writer.erase([digest(USER)], CUTOFF + 10)
    assert times_of(store.recent(USER)) == list(range(20, 30))


def test_every_key_expires(writer, store, raw):
    seed(writer)
    store.record(USER, [seen(3)])
    writer.erase([digest(USERS[1])], CUTOFF)
    assert {raw.ttl(key) // 86_400 for key in raw.keys("*:_*")} <= {27, 28}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timestamp": None}, "timestamp is missing"),
        ({"timestamp": "yesterday"}, "timestamp cannot be read"),
        ({"timestamp": 7}, "before 1980"),
        ({"timestamp": datetime.now(UTC) + timedelta(days=2)}, "timestamp is over a day in the future"),
        ({"surface": None}, "surface is missing"),
        ({"surface": "fed"}, r"surface is not under \[surfaces\]"),
        ({"clicked": "maybe"}, "clicked cannot be read"),
        ({"position": 0}, "position cannot be read"),
        ({"item_id": {"id": 1}}, "item_id cannot be read"),
        ({"item_features": "[unclosed"}, "item_features cannot be read"),
        ({"text_embedding": [[1.0]]}, "text_embedding cannot be read"),
        ({"text_embedding": [1e39]}, "text_embedding cannot be read"),
        ({"text": "x" * 70_000}, "limit is 65,536"),
    ],
)
def test_one_bad_event_is_named_and_none_is_stored(writer, store, change, message):
    seed(writer, users=[])
    with pytest.raises(ValueError, match=rf"events\[1\]: .*{message}"):
        store.record(USER, [seen(3), seen(4) | change])
    assert store.recent(USER) == []


def test_seed_is_laid_out_as_documented_and_damage_is_noticed(writer, store, raw):
    seed(writer, version=5)
    key = f"longhist:{{{digest(USER).hex()[:2]}}}:_seed:{digest(USER).hex()}"
    held = raw.get(key)
    assert held[:20] == b"LR\1\0" + struct.pack("<qq", 5, CUTOFF + 1)
    assert json.loads(zlib.decompress(held[20:])) == {"timestamp": [CUTOFF + 1, CUTOFF + 2], "surface": ["feed"] * 2}
    raw.setrange(key, 30, bytes([held[30] ^ 1]))
    with pytest.raises(DamagedRecordError):
        store.recent(USER)


def test_old_snapshot_does_not_bring_back_an_erased_users_events(start):
    server = start()
    with serving(server.url) as writer, VectorStore.from_url(server.url, timeout=10) as store:
        publish(writer, [USER])
        seed(writer)
        server.client.save()
        writer.erase([digest(USER)], CUTOFF + DAY)
        server.kill()
        server.start()
        with pytest.raises(VersionUnavailableError, match="snapshot"):
            store.recent(USER)

import asyncio
import os
import signal
import traceback
from datetime import timedelta

import numpy as np
import pytest
from published import CUTOFF, DAY, TERMS, USERS, columns, publish, reads_everyone, serving, write

from longhist.featurestore import (
    AsyncVectorStore,
    IncompletePublicationError,
    RedisUnavailableError,
    StoreWriter,
    VectorStore,
    VersionUnavailableError,
    digest,
)
from longhist.jobs.local.servers import free_port

CROWD = [f"puid:{number}" for number in range(4000)]


def whole_story(error):
    return "".join(traceback.format_exception(error.type, error.value, None))


@pytest.mark.parametrize("form", ["redis://{}/0", "redis+cluster://{}", "redis+sentinel://{}/vectors"])
def test_unreachable_redis_raises_one_error_that_names_the_host_and_not_the_password(form):
    host = f"127.0.0.1:{free_port()}"
    url = form.format(f"ranker:s3cret@{host}")
    store, writer = VectorStore.from_url(url), StoreWriter(url, warehouse="ours")
    awaited = AsyncVectorStore.from_url(url)
    calls = [lambda: store.get("puid:1"), lambda: store.notify_click("puid:1"), writer.now, writer.memory]
    for call in [*calls, lambda: writer.delete("v1"), lambda: asyncio.run(awaited.get("puid:1"))]:
        with pytest.raises(RedisUnavailableError, match=f"{host}.* cannot be reached") as error:
            call()
        assert "s3cret" not in whole_story(error)


@pytest.mark.parametrize(
    "url",
    [
        *["redis://:s3cret/1@localhost", "redis://:12#s3cret@localhost", "redis://:12?s3cret@localhost"],
        *["redis://user:s3cret", "http://:s3cret@localhost", "s3cret", "redis://localhost?pasword=s3cret"],
        *["redis+sentinel://:s3cret@localhost", "redis+cluster://:s3cret@localhost/1", "redis://:s3cret@a,b"],
        "redis://:s3cret@localhost?ssl_ca_certs=ca.pem",
    ],
)
def test_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="URL cannot be read") as error:
        VectorStore.from_url(url)
    assert "s3cret" not in whole_story(error)


def test_wrong_password_is_named_and_not_shown(start):
    server = start("user ranker on >right +@all ~*")
    with pytest.raises(RedisUnavailableError, match="refuses the user or the password") as error:
        VectorStore.from_url(f"redis://ranker:s3cret@127.0.0.1:{server.port}").get("puid:1")
    assert "s3cret" not in whole_story(error)


def test_reader_gives_up_on_a_frozen_redis_and_recovers_with_it(start):
    server = start()
    publish(serving(server.url))
    store = VectorStore.from_url(server.url)
    store.get(USERS[0])
    os.kill(server.process.pid, signal.SIGSTOP)
    with pytest.raises(RedisUnavailableError, match="did not answer in time"):
        store.get(USERS[1])
    os.kill(server.process.pid, signal.SIGCONT)
    server.client.ping()
    assert reads_everyone(store)


def test_read_only_redis_is_named_and_still_read(start):
    server = start()
    writer = serving(server.url)
    publish(writer)
    server.client.replicaof("127.0.0.1", free_port())
    with pytest.raises(RedisUnavailableError, match="read-only replica"):
        publish(writer)
    assert reads_everyone(VectorStore.from_url(server.url))


@pytest.mark.parametrize("announced_again", [False, True])
def test_publication_fails_if_redis_restarted_empty_meanwhile(start, announced_again):
    server = start()
    writer = serving(server.url)
    with writer.begin("v1") as out:
        write(out, USERS[:300])
        server.kill()
        server.start()
        if announced_again:
            serving(server.url)
        for step in (lambda: write(out, USERS[300:]), out.complete):
            with pytest.raises(IncompletePublicationError, match="longhist publish"):
                step()
    publish(serving(server.url))
    assert reads_everyone(VectorStore.from_url(server.url))


def test_publication_fails_if_redis_went_back_to_a_snapshot_that_has_every_key(start):
    server = start()
    writer = serving(server.url)
    publish(writer)
    with writer.begin("v1") as out:
        server.client.save()
        write(out, cutoff=CUTOFF + 1)
        server.kill()
        server.start()
        server.client.ping()
        with pytest.raises(IncompletePublicationError, match="lost writes"):
            out.complete()


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl", "allkeys-lru", "allkeys-random"])
def test_publication_that_was_evicted_never_completes(start, policy):
    server = start("maxmemory 8mb", f"maxmemory-policy {policy}")
    with pytest.raises(IncompletePublicationError):
        publish(serving(server.url, 1024), CROWD, width=1024)
    with pytest.raises(VersionUnavailableError):
        VectorStore.from_url(server.url).get_many(CROWD, "v1")


def test_publication_that_finds_records_gone_stops_them_passing_for_new_users(writer, store, raw):
    publish(writer)
    with writer.begin("v1") as out:
        write(out)
        raw.delete(*raw.keys(f"*{digest(USERS[0]).hex()}"))
        with pytest.raises(IncompletePublicationError, match="no record for 1 of the users"):
            out.complete()
    with pytest.raises(VersionUnavailableError):
        store.get(USERS[0])
    assert store.get(USERS[1]) is not None


def test_publication_with_a_refused_user_does_not_complete(writer):
    with pytest.raises(IncompletePublicationError, match="refused"):
        publish(writer, cutoff=CUTOFF + 2 * DAY)
    assert not writer.is_complete("v1")


def test_two_publications_at_once_both_complete(writer, store):
    with writer.begin("v1") as older, writer.begin("v1") as newer:
        write(newer, cutoff=CUTOFF + 1)
        write(older, scale=2)
        newer.complete()
        older.complete()
    assert reads_everyone(store)


def test_full_redis_refuses_vectors_but_still_erases_and_retires(start):
    server = start()
    writer, store = serving(server.url, 1024), VectorStore.from_url(server.url)
    publish(writer, width=1024)
    server.client.config_set("maxmemory", 1)
    with pytest.raises(RedisUnavailableError, match="maxmemory"):
        write(writer.update("v1"), CROWD, width=1024)
    assert reads_everyone(store, width=1024)
    writer.erase([digest(USERS[0])], CUTOFF + 3 * DAY)
    assert store.get(USERS[0]) is None
    assert writer.memory().free == 0
    writer.announce(2, {"v2": TERMS}, None)
    assert writer.delete("v1") >= len(USERS)


@pytest.mark.slow
def test_million_vectors_that_fill_redis_half_way_are_published_once_there_is_room(start):
    server = start("maxmemory 120mb")
    writer, rng = serving(server.url, expiry=timedelta(days=1)), np.random.default_rng(0)
    digests, vectors = rng.integers(0, 256, (1_000_000, 16), np.uint8), np.ones((1_000_000, 8), np.float16)

    def publish_all():
        with writer.begin("v1") as out:
            out.write(digests, vectors, **columns())
            out.complete()

    with pytest.raises(RedisUnavailableError, match="maxmemory"):
        publish_all()
    assert 300_000 < server.client.dbsize() < 700_000
    assert not writer.is_complete("v1")
    server.client.config_set("maxmemory", "1gb")
    publish_all()
    assert writer.is_complete("v1")
    assert None not in writer.records("v1", digests[::100])

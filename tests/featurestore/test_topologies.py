import asyncio
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import eventually
from published import CUTOFF, DAY, TERMS, USERS, columns, publish, reads_everyone, serving, write
from redis.crc import key_slot
from redis_servers import Cluster, SentinelGroup

from longhist.featurestore import (
    AsyncVectorStore,
    ClickWatch,
    Commit,
    Erasure,
    IncompletePublicationError,
    Origin,
    RedisUnavailableError,
    VectorStore,
    VersionUnavailableError,
    digest,
)
from longhist.jobs.local.servers import free_port

CROWD = [f"puid:{number}" for number in range(5000)]
DOCUMENTED_USERS = re.findall(r"^user .*", (Path(__file__).parents[2] / "docs/redis.md").read_text(), re.MULTILINE)


def use_everything(writer_url, ranker_url):
    async def use_asyncio():
        async with AsyncVectorStore.from_url(ranker_url, timeout=10) as store, ClickWatch(writer_url) as watch:
            assert [found is None for found in await store.get_many([USERS[0], "puid:x", "puid:y"])] == [0, 1, 1]
            await store.notify_click(USERS[1])
            assert await watch.take_lease() == 2

    with serving(writer_url) as writer, VectorStore.from_url(ranker_url, timeout=10) as store:
        publish(writer)
        assert writer.is_complete("v1")
        assert reads_everyone(store)
        assert not writer.update("v1").renew(list(map(digest, USERS)), **columns(cutoff=CUTOFF + 1)).any()
        store.notify_click(USERS[0])
        asyncio.run(use_asyncio())
        with writer.clicks.lease():
            assert writer.clicks.backlog().users == 2
            taken = writer.clicks.take()
            store.notify_click(USERS[0])
            assert writer.clicks.settle(taken) == 1
        writer.erase([digest(USERS[0])], CUTOFF + DAY)
        assert store.get(USERS[0]) is None
        assert writer.memory().free > 0
        assert writer.now() > writer.records("v1", [digest(USERS[1])])[0].cutoff
        writer.announce(2, {"v2": TERMS}, None)
        assert writer.delete("v1") == len(USERS) + 256

        origin, erasure = Origin(["here"], {"rollout": Commit(3, "abc")}), Erasure(digest(USERS[0]), 7, CUTOFF)
        writer.origin.advance(origin)
        writer.origin.add_erasures([erasure])
        with writer.begin("v2", (0, 2)) as shard:
            shard.complete()
        assert writer.oldest_shard("v2", 2) == 1
        writer.delete_all()
        assert (writer.state(), writer.origin.read(), list(writer.origin.erasures())) == (None, origin, [erasure])


def logins(url):
    return [url.replace("://", f"://{user}:{user.upper()}_PASSWORD@") for user in ("writer", "ranker")]


@pytest.fixture(scope="module")
def shared_cluster(start):
    return Cluster(lambda *settings: start(*settings, *DOCUMENTED_USERS))


@pytest.fixture
def cluster(shared_cluster):
    for node in shared_cluster.nodes:
        node.client.flushall()
    return shared_cluster


@pytest.mark.parametrize("scheme", ["rediss", "rediss+sentinel", "rediss+cluster"])
def test_everything_works_over_tls_with_client_certificates(start, tmp_path, scheme):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = [f"tls-key-file {key}", f"tls-cert-file {certificate}", f"tls-ca-cert-file {certificate}"]
    settings, where = [f"tls-port {port}", *tls, *DOCUMENTED_USERS], f"127.0.0.1:{port}?"
    if scheme == "rediss+cluster":
        clustered = ["cluster-enabled yes", "tls-cluster yes", f"cluster-port {free_port()}"]
        node = start(*settings, *clustered, "cluster-announce-ip 127.0.0.1").client
        node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO"))
    else:
        start(*settings)
    if scheme == "rediss+sentinel":
        watch = [f"sentinel monitor vectors 127.0.0.1 {port} 1", "tls-replication yes", "user asker on >pw +sentinel"]
        start(f"tls-port {(sentinel := free_port())}", *tls, *watch, sentinel=True).client.execute_command(
            "ACL", "SETUSER", "default", "off"
        )
        where = f"127.0.0.1:{sentinel}/vectors?sentinel_username=asker&sentinel_password=pw&"

    url = f"{scheme}://{where}ssl_certfile={certificate}&ssl_keyfile={key}"
    use_everything(*logins(f"{url}&ssl_ca_certs={certificate}"))
    with pytest.raises(RedisUnavailableError, match="certificate verify failed"):
        VectorStore.from_url(url, timeout=10).get(USERS[0])


def test_rankers_user_cannot_write_and_neither_user_can_leave_the_name(start):
    writer_url, ranker_url = logins(start(*DOCUMENTED_USERS).url)
    out_of_bounds = [
        lambda: serving(ranker_url),
        lambda: serving(writer_url, name="other"),
        lambda: VectorStore.from_url(ranker_url, "other").get(USERS[0]),
    ]
    for call in out_of_bounds:
        with pytest.raises(RedisUnavailableError, match="does not let this user"):
            call()


def test_everything_works_with_the_permissions_that_the_first_release_documented(start):
    ranker = "%R~longhist:* ~longhist:{clicks}:* +get +mget +eval +time +hget +hset +zadd"
    writer = (
        "~longhist:* +get +mget +getrange +exists +set +setrange +pexpire +rename +unlink +scan +eval +time +info "
        "+hget +hmget +hdel +zadd +zcard +zrange +zrem"
    )
    server = start(f"user ranker on >RANKER_PASSWORD {ranker}", f"user writer on >WRITER_PASSWORD {writer}")
    use_everything(*logins(server.url))


def test_socket_database_number_and_encoded_password(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "r"
    server = start(f"unixsocket {path}", "user odd on >p@ss/:# +@all ~*")
    use_everything(f"unix://{path}?db=3", f"redis://odd:p%40ss%2F%3A%23@127.0.0.1:{server.port}/3")
    assert list(server.client.info("keyspace")) == ["db3"]


def test_everything_works_on_a_cluster_with_the_documented_permissions(cluster):
    use_everything(*logins(cluster.url))


def test_users_spread_evenly_over_a_cluster(cluster):
    publish(serving(cluster.url), CROWD)
    sizes = [node.client.dbsize() for node in cluster.nodes]
    assert max(sizes) < 1.15 * min(sizes)


def test_plain_url_to_a_cluster_says_which_to_use(cluster):
    url = cluster.nodes[0].url
    for call in (lambda: serving(url), lambda: VectorStore.from_url(url).get_many(USERS, "v1")):
        with pytest.raises(RedisUnavailableError, match=r"use redis\+cluster://"):
            call()


@pytest.mark.parametrize("emptied", range(3))
def test_users_of_an_emptied_primary_raise_and_never_pass_for_new(cluster, emptied):
    writer, store = serving(cluster.url), VectorStore.from_url(cluster.url, timeout=10)
    publish(writer)
    cluster.nodes[emptied].client.flushall()
    records = writer.records("v1", list(map(digest, USERS[:30])))
    lost = [user for user, record in zip(USERS, records, strict=False) if record is None]
    kept = next(user for user in USERS if user not in lost)
    assert store.get(kept, "v1") is not None
    assert not writer.is_complete("v1")
    for users in ([lost[0]], [kept, lost[1]], USERS):
        with pytest.raises(VersionUnavailableError):
            store.get_many(users, "v1")
    publish(serving(cluster.url))
    assert reads_everyone(store)


def test_resharding_during_a_publish_loses_nothing_and_readers_see_no_gap(cluster):
    writer, store = serving(cluster.url), VectorStore.from_url(cluster.url, timeout=10)
    publish(writer, CROWD)
    source, target, _ = cluster.nodes
    slots = [slot for slot in (key_slot(b"%02x" % partition) for partition in range(256)) if slot < 16384 // 3]
    strangers = [f"uniq:{number}" for number in range(1000)]

    with ThreadPoolExecutor(1) as thread, writer.begin("v1") as out:
        write(out, CROWD[:2000], cutoff=CUTOFF + 1)
        rest = []

        def while_a_slot_is_split():
            rest.append(thread.submit(write, out, CROWD[2000:], cutoff=CUTOFF + 1))
            assert reads_everyone(store, CROWD)
            assert not any(store.get_many(strangers))
            time.sleep(1.5)
            assert not rest[0].done()

        cluster.move_slot(slots[0], source, target, while_a_slot_is_split)
        for slot in slots[1:20]:
            cluster.move_slot(slot, source, target)
        assert not any(rest[0].result())
        out.complete()
    assert {found.cutoff.timestamp() for found in store.get_many(CROWD)} == {(CUTOFF + 1) / 1e6}


def test_everything_works_through_sentinel_with_the_documented_permissions(start):
    group = SentinelGroup(
        lambda *settings, sentinel=False: start(*settings, *DOCUMENTED_USERS * (not sentinel), sentinel=sentinel)
    )
    use_everything(*logins(group.url))


@pytest.mark.slow
def test_publish_and_reader_follow_a_sentinel_failover(start):
    group = SentinelGroup(start)
    writer, store = serving(group.url), VectorStore.from_url(group.url)
    publish(writer)
    assert reads_everyone(store)
    with writer.begin("v1") as out:
        write(out, CROWD[:2000])
        written = group.primary.client.info("replication")["master_repl_offset"]
        eventually(lambda: group.replica.client.info("replication")["slave_repl_offset"] >= written)
        group.primary.kill()
        with pytest.raises(RedisUnavailableError):
            store.get(USERS[0])
        write(out, CROWD[2000:])
        out.complete()
    assert group.has_failed_over()
    assert reads_everyone(store, CROWD)


@pytest.mark.slow
def test_publication_fails_if_it_went_on_writing_to_a_replaced_primary(start):
    group = SentinelGroup(start)
    writer = serving(group.url)
    with writer.begin("v1") as out:
        write(out, CROWD[:2000])
        group.sentinel.client.sentinel_failover("vectors")
        eventually(group.has_failed_over)
        write(out, CROWD[2000:])
        with pytest.raises(IncompletePublicationError):
            out.complete()

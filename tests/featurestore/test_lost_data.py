"""A Redis that has lost data looks healthy. Reads must not trust it, nor distrust one that has lost nothing."""

import asyncio

import pytest
from processes import eventually
from published import CUTOFF, DAY, USERS, publish, reads_everyone, serving, write
from redis_servers import Cluster, Endpoint

from longhist.featurestore import AsyncVectorStore, Incident, Outcome, VectorStore, VersionUnavailableError, digest

ANN, NOBODY = USERS[0], "puid:nobody"


def reader(url):
    return VectorStore.from_url(url, timeout=30)


def replica_of(start, primary):
    replica = start(f"replicaof 127.0.0.1 {primary.port}")
    eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
    return replica


def test_reads_raise_after_a_restart_from_an_old_snapshot_until_the_next_publish(start):
    server = start()
    writer, running = serving(server.url), reader(server.url)
    publish(writer)
    server.client.save()
    writer.erase([digest(ANN)], CUTOFF + 2 * DAY)
    assert running.get(ANN) is None
    server.restart()

    async def awaited():
        async with AsyncVectorStore.from_url(server.url, timeout=30) as store:
            await store.get(ANN)

    for read in (lambda: running.get(ANN), lambda: reader(server.url).get(NOBODY), lambda: asyncio.run(awaited())):
        with pytest.raises(VersionUnavailableError, match=r"restarted from a snapshot.*longhist publish"):
            read()
    assert not writer.is_complete("v1")
    publish(writer)
    assert writer.is_complete("v1")
    assert reads_everyone(running)


def test_one_primary_of_a_cluster_that_restarts_from_a_snapshot_fails_only_its_own_users(start):
    cluster = Cluster(start)
    writer, store = serving(cluster.url), reader(cluster.url)
    publish(writer)
    assert reads_everyone(store)
    restarted = cluster.nodes[1]
    theirs = {key.decode().rpartition(":")[2] for key in restarted.client.keys("*")}
    lost, kept = ([user for user in USERS if (digest(user).hex() in theirs) == side] for side in (True, False))
    restarted.client.save()
    restarted.restart()
    eventually(lambda: b"cluster_state:ok" in restarted.client.execute_command("CLUSTER", "INFO"))
    assert reads_everyone(store, kept)
    with pytest.raises(VersionUnavailableError, match="snapshot"):
        store.get_many([kept[0], lost[0]])


def test_restart_from_an_append_only_file_and_a_promoted_replica_are_read_as_before(start):
    server = start("appendonly yes", "appendfsync always", "repl-diskless-sync-delay 0")
    publish(serving(server.url))
    server.restart()
    replica = replica_of(start, server)
    replica.client.replicaof("NO", "ONE")
    for url in (server.url, replica.url):
        assert reads_everyone(reader(url))
        assert reader(url).get(NOBODY) is None
        assert serving(url).is_complete("v1")
        assert serving(url).incidents("v1") == {Incident.REPLACED}


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru"])
def test_evicted_user_raises_instead_of_reading_as_new(start, policy):
    server = start("maxmemory 1gb", f"maxmemory-policy {policy}")
    writer, store = serving(server.url, 1024), reader(server.url)
    publish(writer, width=1024)
    assert store.get(NOBODY) is None
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] - 400_000)
    eventually(lambda: server.client.info("stats")["evicted_keys"] > 50)
    server.client.config_set("maxmemory", "1gb")

    records = writer.records("v1", list(map(digest, USERS)))
    evicted = [user for user, record in zip(USERS, records, strict=True) if record is None]
    assert evicted
    for user in evicted:
        with pytest.raises(VersionUnavailableError):
            store.get(user)
    publish(serving(server.url, 1024), width=1024)
    assert store.get(NOBODY) is None


def test_ranker_that_may_not_ask_about_the_server_still_reads_and_is_warned_once(start, caplog):
    server = start("user ranker on >pw %R~longhist:* +get +mget")
    publish(serving(server.url))
    store = reader(server.url.replace("://", "://ranker:pw@"))
    assert reads_everyone(store)
    assert store.get(NOBODY) is None
    assert caplog.text.count("+info") == 1


def test_vector_of_an_erased_history_never_replaces_its_tombstone_whatever_its_cutoff(writer, store):
    publish(writer, [ANN], cutoff=CUTOFF - 2, last_event_at=CUTOFF - DAY)
    writer.erase([digest(ANN)], CUTOFF - 1)
    assert write(writer.update("v1"), [ANN], cutoff=CUTOFF, last_event_at=CUTOFF - DAY) == [Outcome.STALE]
    assert store.get(ANN) is None


def test_clicks_and_writes_follow_a_failover_behind_one_address(start):
    old = start("repl-diskless-sync-delay 0")
    new = replica_of(start, old)

    async def fail_over_under(endpoint):
        writer, store = serving(endpoint.url), reader(endpoint.url)
        async with AsyncVectorStore.from_url(endpoint.url, timeout=30) as awaited:
            publish(writer)
            store.notify_click(USERS[0])
            await awaited.notify_click(USERS[1])
            eventually(lambda: new.client.zcard("longhist:{clicks}:pending") == 2)
            new.client.replicaof("NO", "ONE")
            old.client.replicaof("127.0.0.1", new.port)
            endpoint.target = new

            for user in USERS[2:32]:
                store.notify_click(user)
            await awaited.notify_click(USERS[32])
            assert writer.clicks.settle(dict.fromkeys(USERS[:33], b"*")) == 33

    with Endpoint(old) as endpoint:
        asyncio.run(fail_over_under(endpoint))

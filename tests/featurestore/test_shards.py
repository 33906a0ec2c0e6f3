import itertools

import pytest
from published import CUTOFF, TERMS, USERS, publish, reads_everyone, serving, write

from longhist.featurestore import VectorStore, VersionUnavailableError


def publish_shard(writer, index, count=3, **changes):
    with writer.begin("v1", (index, count)) as out:
        write(out, USERS[index::count], **changes)
        out.complete()


@pytest.mark.parametrize("order", [*itertools.permutations(range(2)), (2, 0, 0, 1)])
def test_version_is_readable_only_once_every_shard_has_finished(writer, store, order):
    for index in order:
        with pytest.raises(VersionUnavailableError, match="not yet published in full"):
            store.get("puid:nobody")
        publish_shard(writer, index, len(set(order)))
    assert writer.is_complete("v1")
    assert reads_everyone(store)


def test_shard_that_was_cut_short_is_the_only_one_to_run_again(writer, store):
    publish_shard(writer, 0)
    with writer.begin("v1", (1, 3)) as cut_short:
        write(cut_short, USERS[1:30:3])
    publish_shard(writer, 2)
    assert not writer.is_complete("v1")
    publish_shard(writer, 1)
    assert reads_everyone(store)


@pytest.mark.parametrize("between", ["another split", "retired", "emptied"])
def test_shards_that_no_longer_hold_do_not_count(writer, raw, between):
    publish_shard(writer, 0, 3 if between == "another split" else 2)
    if between == "retired":
        writer.announce(2, {}, None)
    elif between == "emptied":
        raw.flushall()
    writer.announce(3, {"v1": TERMS}, "v1")
    publish_shard(writer, 1, 2)
    assert not writer.is_complete("v1")
    publish_shard(writer, 0, 2)
    assert writer.is_complete("v1")


def test_after_a_restart_from_a_snapshot_every_shard_must_run_again(start):
    server = start()
    writer, store = serving(server.url), VectorStore.from_url(server.url, timeout=30)
    for index in range(2):
        publish_shard(writer, index, 2)
    server.client.save()
    server.restart()
    publish_shard(writer, 1, 2)
    assert not writer.is_complete("v1")
    publish(writer)
    publish_shard(writer, 1, 2, cutoff=CUTOFF + 1)  # shard 0's stamp is older than the whole publication's
    assert reads_everyone(store)


def test_coverage_ends_when_the_oldest_shards_records_can_expire(writer, raw):
    for index in range(3):
        publish_shard(writer, index)
    earliest = min(raw.pexpiretime(key) for key in raw.keys("*:v1:" + "?" * 32))
    assert max(raw.pexpiretime(key) for key in raw.keys("*:covered")) <= earliest

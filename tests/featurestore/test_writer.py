import hashlib
import re
import struct
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from published import CUTOFF, DAY, TERMS, USERS, WIDTH, columns, publish, serving, vector_of, write

from longhist.featurestore import (
    DamagedRecordError,
    ForeignKeysError,
    Kind,
    NewerFormatError,
    Outcome,
    Served,
    StoreError,
    StoreWriter,
    VectorStore,
    VersionUnavailableError,
    bytes_per_record,
    digest,
)

ANN = "puid:42"
ONLY_ANN = [digest(ANN)]
ANNS_KEY = f"longhist:{{{digest(ANN).hex()[:2]}}}:v1:{digest(ANN).hex()}"


def now():
    return time.time_ns() // 1000


def test_cutoff_inside_the_lag_is_refused_for_every_kind_of_write(writer):
    out, too_late = writer.update("v1"), now() - 2 * DAY + 60_000_000
    write(out, [ANN])
    assert write(out, [ANN], cutoff=too_late) == [Outcome.INSIDE_LAG]
    assert out.renew(ONLY_ANN, **columns(cutoff=too_late)).tolist() == [Outcome.INSIDE_LAG]
    assert out.clear(ONLY_ANN, cutoff=too_late, timelines_version=1).tolist() == [Outcome.INSIDE_LAG]
    assert write(out, [ANN], cutoff=now() - 2 * DAY) == [Outcome.WRITTEN]


def test_lag_goes_by_the_clock_of_redis_when_the_workers_is_a_day_fast(writer, monkeypatch):
    true_time = time.time_ns()
    monkeypatch.setattr(time, "time_ns", lambda: true_time + DAY * 1000)
    monkeypatch.setattr(time, "time", lambda: true_time / 1e9 + 86_400)
    assert write(writer.update("v1"), [ANN], cutoff=now() - 2 * DAY) == [Outcome.INSIDE_LAG]
    assert abs(writer.now().timestamp() - true_time / 1e9) < 600


def test_event_at_the_cutoff_is_refused_and_one_a_microsecond_earlier_is_not(writer):
    outcomes = write(writer.update("v1"), USERS[:3], last_event_at=CUTOFF + np.array([1, 0, -1]))
    assert outcomes == [Outcome.EVENT_AFTER_CUTOFF, Outcome.EVENT_AFTER_CUTOFF, Outcome.WRITTEN]


def test_vector_that_is_not_finite_in_fp16_is_refused_and_its_neighbours_land(writer):
    vectors, digests = np.ones((6, WIDTH), np.float32), list(map(digest, USERS[:6]))
    vectors[:, 3] = [np.nan, 65_504, np.inf, -70_000, -65_504, 1e-10]
    outcomes = writer.update("v1").write(digests, vectors, **columns())
    assert (outcomes == Outcome.NOT_FINITE).tolist() == [True, False, True, True, False, False]
    assert [record is None for record in writer.records("v1", digests)] == (outcomes == Outcome.NOT_FINITE).tolist()


def test_vector_of_another_width_is_refused(writer):
    assert write(writer.update("v1"), [ANN], width=WIDTH + 1) == [Outcome.WRONG_WIDTH]


@pytest.mark.parametrize("change", [{"cutoff": datetime.now(UTC)}, {"cutoff": 1.5}, {"fingerprint": [1, 2]}])
def test_column_of_the_wrong_type_or_length_is_named(writer, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        write(writer.update("v1"), [ANN], **change)


@pytest.mark.parametrize("dtype", ["S16", "V16", object])
def test_digests_that_end_in_zeros_survive_any_array(writer, dtype):
    digests = [b"a" + bytes(15), bytes(16)]
    writer.update("v1").clear(np.array(digests, dtype), cutoff=CUTOFF, timelines_version=1)
    assert [record.kind for record in writer.records("v1", digests)] == [Kind.EMPTY] * 2


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=1, max_size=6))
def test_any_order_of_writes_leaves_the_newest(redis_server, writes):
    with serving(redis_server, name=f"order{time.time_ns()}") as writer:
        out, newest = writer.update("v1"), None
        for later, timelines, empty in writes:
            order = {"cutoff": CUTOFF + later, "timelines_version": timelines}
            outcome = out.clear(ONLY_ANN, **order) if empty else write(out, [ANN], **order)
            wins = newest is None or (later, timelines) >= newest[:2]
            assert outcome[0] == (Outcome.WRITTEN if wins else Outcome.STALE)
            newest = (later, timelines, empty) if wins else newest
        (record,) = writer.records("v1", ONLY_ANN)
        assert (record.timelines_version, record.vector is None) == newest[1:]
        assert record.cutoff.microsecond == (CUTOFF + newest[0]) % 1_000_000


def test_renewal_moves_the_cutoff_and_expiry_only_of_the_same_vector(writer, store, raw):
    publish(writer, [ANN], fingerprint=-1)
    before, out = store.get(ANN), writer.update("v1")
    raw.expire(ANNS_KEY, 100)
    assert out.renew(ONLY_ANN, **columns(cutoff=CUTOFF + 5, fingerprint=-2)).tolist() == [Outcome.NEEDS_VECTOR]
    assert out.renew([digest("puid:new")], **columns()).tolist() == [Outcome.NEEDS_VECTOR]
    assert out.renew(ONLY_ANN, **columns(cutoff=CUTOFF - 5, fingerprint=-1)).tolist() == [Outcome.STALE]
    assert raw.ttl(ANNS_KEY) <= 100
    assert out.renew(ONLY_ANN, **columns(cutoff=CUTOFF + 5, fingerprint=2**64 - 1)).tolist() == [Outcome.WRITTEN]
    assert store.get(ANN).cutoff - before.cutoff == timedelta(microseconds=5)
    assert np.array_equal(store.get(ANN).vector, before.vector)
    assert raw.ttl(ANNS_KEY) > 27 * 86_400


def test_expiry_counts_from_the_write_and_an_equal_write_renews_it(writer, raw):
    long_ago = {"cutoff": CUTOFF - 400 * DAY, "last_event_at": CUTOFF - 500 * DAY}
    write(writer.update("v1"), [ANN], **long_ago)
    raw.expire(ANNS_KEY, 100)
    assert write(writer.update("v1"), [ANN], **long_ago) == [Outcome.WRITTEN]
    assert raw.ttl(ANNS_KEY) == pytest.approx(28 * 86_400, abs=600)


def test_erasure_hides_every_version_and_a_publish_under_way_loses_to_it(writer, store):
    writer.announce(2, {"v1": TERMS, "v2": TERMS}, "v1")
    publish(writer, [ANN])
    with writer.begin("v2") as under_way:
        writer.erase(ONLY_ANN, now())
        assert write(under_way, [ANN], cutoff=now() - 2 * DAY, timelines_version=99) == [Outcome.STALE]
        under_way.complete()
    assert [store.get(ANN, "v1"), store.get(ANN, "v2")] == [None, None]


def test_events_after_an_erasure_get_a_vector_that_replaying_it_leaves_alone(writer, store):
    writer.erase(ONLY_ANN, CUTOFF - 2 * DAY)
    publish(writer, [ANN])
    writer.erase(ONLY_ANN, CUTOFF - 2 * DAY)
    assert store.get(ANN) is not None


def test_no_key_or_value_holds_a_users_id(writer, raw):
    publish(writer, ["puid:ann-example"])
    assert not any(b"ann-example" in key + raw.get(key) for key in raw.scan_iter(count=1000))


def test_any_damaged_byte_raises_in_the_reader_and_is_overwritten(writer, store, raw):
    publish(writer, [ANN], cutoff=CUTOFF + 1)
    sound, out = raw.get(ANNS_KEY), writer.update("v1")
    flipped = [sound[:at] + bytes([sound[at] ^ 0x41]) + sound[at + 1 :] for at in range(len(sound))]
    for damaged in [*flipped, b"", sound[:20], sound[:48], sound[:-2], sound + b"\0\0"]:
        raw.set(ANNS_KEY, damaged)
        with pytest.raises(DamagedRecordError, match="longhist publish"):
            store.get(ANN)
        assert isinstance(writer.records("v1", ONLY_ANN)[0], DamagedRecordError)
        assert out.renew(ONLY_ANN, **columns(cutoff=CUTOFF + 2)).tolist() == [Outcome.NEEDS_VECTOR]
        assert write(out, [ANN]) == [Outcome.WRITTEN]
        assert np.array_equal(store.get(ANN).vector, vector_of(ANN))


def test_damaged_state_raises_in_the_reader_and_a_publish_mends_it(writer, store, raw):
    publish(writer)
    raw.set("longhist:{00}:state", "{")
    with pytest.raises(DamagedRecordError):
        store.live_version()
    assert not writer.is_complete("v1")
    writer.announce(1, {"v1": TERMS}, "v1")
    publish(writer)
    assert store.get(ANN) is not None


def test_newer_formats_are_refused_by_name_and_left_alone(writer, store, raw):
    publish(writer, [ANN])
    fields = b"LH\x02" + raw.get(ANNS_KEY)[3:40]
    raw.set(ANNS_KEY, fields + hashlib.sha1(fields).digest()[:4] + b"whatever follows")
    with pytest.raises(NewerFormatError, match="format 2"):
        store.get(ANN)
    assert write(writer.update("v1"), [ANN], cutoff=CUTOFF + 1) == [Outcome.NEWER_FORMAT]
    raw.set("longhist:{00}:state", '{"format": 2}')
    for call in (store.live_version, lambda: writer.announce(2, {}, None)):
        with pytest.raises(NewerFormatError, match="format 2"):
            call()


def test_client_written_from_the_documentation_reads_the_record(writer, raw):
    publish(writer, ["puid:ñ{}*"], timelines_version=12, fingerprint=2**63 + 5)
    name = hashlib.sha256("puid:ñ{}*".encode()).hexdigest()[:32]
    record = raw.get(f"longhist:{{{name[:2]}}}:v1:{name}")
    assert struct.unpack("<2sBBIqqqQ", record[:40]) == (b"LH", 1, 0, WIDTH, CUTOFF, 12, CUTOFF - DAY, 2**63 + 5)
    assert record[40:48] == hashlib.sha1(record[:40]).digest()[:4] + hashlib.sha1(record[48:]).digest()[:4]
    assert list(struct.unpack(f"<{WIDTH}e", record[48:])) == vector_of("puid:ñ{}*").tolist()


def test_documented_example_is_what_this_release_writes_and_reads(redis_url, store, raw):
    page = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    key, record = re.search(r"^(longhist:\{..\}:v1:\w+)\n([\w ]+)$", page, re.MULTILINE).groups()
    new_year = 1_767_225_600_000_000
    with serving(redis_url, width=2).begin("v1") as out:
        header = {"cutoff": new_year, "last_event_at": new_year - DAY, "timelines_version": 5, "fingerprint": 7}
        out.write(ONLY_ANN, np.array([[1, -2.5]]), **header)
        out.complete()
    assert raw.get(key) == bytes.fromhex(record)
    assert (store.get(ANN).vector.tolist(), store.get(ANN).cutoff) == ([1, -2.5], datetime(2026, 1, 1, tzinfo=UTC))


def test_keys_of_another_warehouse_are_refused(writer, redis_url, raw):
    publish(writer, [ANN])
    out, other = writer.update("v1"), StoreWriter(redis_url, warehouse="theirs")
    calls = [lambda: other.announce(9, {}, None), lambda: other.begin("v1"), lambda: other.erase(ONLY_ANN, now())]
    for call in [*calls, lambda: other.delete("v1")]:
        with pytest.raises(ForeignKeysError, match="another warehouse"):
            call()
    raw.flushall()
    other.announce(1, {"v1": TERMS}, "v1")
    with pytest.raises(ForeignKeysError):
        write(out, [ANN])


def test_two_names_share_a_redis_without_touching(writer, store, redis_url):
    publish(writer, [ANN])
    staging = serving(redis_url, name="longhist-staging", warehouse="theirs")
    publish(staging, [ANN], scale=2)
    assert VectorStore.from_url(redis_url, name="longhist-staging").get(ANN).vector[0] == 2 * vector_of(ANN)[0]
    staging.announce(2, {}, None)
    staging.delete("v1")
    assert np.array_equal(store.get(ANN).vector, vector_of(ANN))


def test_older_announcement_never_undoes_a_newer(writer, store):
    assert writer.announce(2**53 - 1, {"v2": TERMS}, "v2")
    assert not writer.announce(2**53 - 2, {"v1": TERMS}, "v1")
    assert store.live_version() == "v2"
    with pytest.raises(VersionUnavailableError):
        writer.update("v1")


@pytest.mark.parametrize("version", ["v*", "{v}", "v:1", ""])
def test_version_that_could_match_other_keys_is_refused(writer, version):
    for call in (lambda: writer.announce(2, {version: TERMS}, None), lambda: writer.delete(version)):
        with pytest.raises(ValueError, match="Redis key"):
            call()


def test_only_a_retired_versions_keys_can_be_deleted(writer, store, raw):
    writer.announce(2, {"v1": TERMS, "v10": TERMS}, "v1")
    publish(writer)
    publish(writer, version="v10")
    with pytest.raises(StoreError, match="is served"):
        writer.delete("v1")
    writer.announce(3, {"v10": TERMS}, "v10")
    assert writer.delete("v1") >= len(USERS)
    assert not raw.keys("*:v1:*")
    assert None not in store.get_many(USERS)


@pytest.mark.parametrize("width", [64, 1024])
def test_estimate_of_a_records_memory_is_close(start, width):
    server, users = start("maxmemory 200mb"), [f"puid:{number}" for number in range(5000)]
    with StoreWriter(server.url, warehouse="ours") as writer:
        writer.announce(1, {"20270102-101010-123abcd": Served(TERMS.lag, width)}, None)
        before = writer.memory()
        write(writer.update("20270102-101010-123abcd"), users, width=width)
        writer.close()
        cost = (before.free - writer.memory().free) / len(users)
    assert cost == pytest.approx(bytes_per_record(width), rel=0.15)


def test_eviction_policy_is_reported_only_where_it_can_evict(start):
    server = start("maxmemory-policy volatile-lru")
    writer = serving(server.url)
    assert writer.memory().evicting_policy is None
    server.client.config_set("maxmemory", "1gb")
    assert writer.memory().evicting_policy == "volatile-lru"
    server.client.config_set("maxmemory-policy", "noeviction")
    assert writer.memory().evicting_policy is None

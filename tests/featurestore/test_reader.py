import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import eventually
from published import CUTOFF, TERMS, USERS, publish, reads_everyone, serving, vector_of, write

from longhist.featurestore import AsyncVectorStore, VersionUnavailableError, canonical_user, digest
from longhist.featurestore.ids import read_id

ANN, NOBODY = USERS[0], "puid:nobody"


def test_get_returns_the_vector_with_its_version_times_and_age(writer, store):
    publish(writer)
    found = store.get(ANN)
    assert found.vector.dtype == np.float32
    assert found.vector.flags.writeable
    assert np.array_equal(found.vector, vector_of(ANN))
    assert (found.model_version, found.cutoff.tzinfo) == ("v1", UTC)
    assert found.cutoff.timestamp() == CUTOFF / 1e6
    assert found.cutoff - found.last_event_at == timedelta(days=1)
    assert timedelta(days=3) < found.age < timedelta(days=3.5)


def test_every_finite_half_is_read_back_exactly(redis_url, store):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    with serving(redis_url, width=len(halves)).begin("v1") as out:
        out.write([digest(ANN)], halves[None], cutoff=CUTOFF, timelines_version=0, last_event_at=0, fingerprint=0)
        out.complete()
    for found in (store.get(ANN), *store.get_many([ANN, ANN])):
        assert found.vector.tobytes() == halves.astype(np.float32).tobytes()


def test_get_many_keeps_order_with_unknown_empty_and_repeated_users(writer, store):
    publish(writer)
    writer.update("v1").clear([digest(USERS[1])], cutoff=CUTOFF + 1, timelines_version=1)
    asked = [NOBODY, *USERS[::-1], *(f"uniq:{number}" for number in range(600)), ANN]
    for user, found in zip(asked, store.get_many(iter(asked)), strict=True):
        if user in USERS and user != USERS[1]:
            assert np.array_equal(found.vector, vector_of(user))
        else:
            assert found is None
    assert store.get_many([]) == []
    with pytest.raises(TypeError, match="list of users"):
        store.get_many(ANN)


@pytest.mark.parametrize("user", ["42", "PUID:42", "user:42", "puid:", "puid:  ", 42])
def test_id_without_its_kind_raises_instead_of_reading_as_a_new_user(writer, store, user):
    publish(writer)
    for call in (store.get, store.notify_click, lambda user: store.get_many([ANN, user])):
        with pytest.raises(ValueError, match="puid:42"):
            call(user)
    assert writer.clicks.take() == {}


def test_spaces_around_an_id_are_dropped_as_ingest_drops_them(writer, store):
    publish(writer)
    assert np.array_equal(store.get(" puid: 7 ").vector, vector_of("puid:7"))
    store.notify_click("puid:7 ")
    assert list(writer.clicks.take()) == ["puid:7"]


@given(st.text("019eE+.-_aN ", min_size=1, max_size=8).filter(str.strip))
def test_any_id_names_the_user_that_ingest_makes_of_it(identifier):
    try:
        expected = f"puid:{read_id(identifier) or identifier.strip()}"
    except ValueError:
        with pytest.raises(ValueError, match="lost digits"):
            canonical_user(f"puid:{identifier}")
    else:
        assert canonical_user(f"puid:{identifier}") == expected


def test_hit_miss_and_click_each_cost_one_round_trip(writer, store, raw, monkeypatch):
    monkeypatch.setattr("longhist.featurestore.lookup.RECHECK_SECONDS", 3600)
    publish(writer)
    store.get(ANN)
    calls = [lambda: store.get(ANN), lambda: store.get(ANN, "v1"), lambda: store.get(NOBODY)]
    for call in [*calls, lambda: store.get_many(USERS[:100]), lambda: store.notify_click(ANN)]:
        before = raw.info("stats")["total_writes_processed"]
        call()
        assert raw.info("stats")["total_writes_processed"] - before == 2  # replies: to the call, and to INFO


def test_version_is_unreadable_until_a_full_publication_completes(writer, store):
    write(writer.update("v1"))
    with writer.begin("v1") as out:
        write(out)
        for user in (ANN, NOBODY):
            with pytest.raises(VersionUnavailableError, match="not yet published in full"):
                store.get(user)
        assert not writer.is_complete("v1")
        out.complete()
    assert writer.is_complete("v1")
    assert reads_everyone(store)


def test_later_publication_and_announcement_leave_the_version_readable(writer, store):
    publish(writer)
    writer.announce(2, {"v1": TERMS, "v2": TERMS}, "v1")
    with writer.begin("v1") as abandoned:
        write(abandoned, USERS[:100], cutoff=CUTOFF + 1)
        assert reads_everyone(store)
    assert store.get(NOBODY) is None


def test_reader_follows_the_live_version_and_never_mixes_two(writer, store):
    publish(writer)
    writer.announce(2, {"v1": TERMS, "v2": TERMS}, "v1")
    publish(writer, version="v2", scale=2)
    assert reads_everyone(store)
    writer.announce(3, {"v1": TERMS, "v2": TERMS}, "v2")
    assert {found.model_version for found in store.get_many(USERS * 2)} == {"v2"} == {store.live_version()}
    assert np.array_equal(store.get(ANN).vector, 2 * store.get(ANN, model_version="v1").vector)


def test_retired_version_raises_at_once_and_needs_a_new_publication_to_return(writer, store):
    publish(writer)
    writer.announce(2, {"v2": TERMS}, None)
    with pytest.raises(VersionUnavailableError, match=r"v1 is not served.*Served: v2"):
        store.get(ANN, "v1")
    with pytest.raises(VersionUnavailableError, match="No model version is live"):
        store.get(ANN)
    writer.announce(3, {"v1": TERMS}, "v1")
    with pytest.raises(VersionUnavailableError, match="not yet published"):
        store.get(ANN)


def test_emptied_redis_raises_until_it_is_published_again(writer, store, raw):
    publish(writer)
    assert reads_everyone(store)
    raw.flushall()
    for call in (store.live_version, lambda: store.get(ANN), lambda: store.get_many(USERS, "v1")):
        with pytest.raises(VersionUnavailableError, match="longhist publish"):
            call()
    writer.announce(1, {"v1": TERMS}, "v1")
    assert not writer.is_complete("v1")
    publish(writer)
    assert reads_everyone(store)


@pytest.mark.parametrize("rewritten", [False, True], ids=["published so", "expiry shortened since"])
def test_expired_users_raise_while_refreshed_ones_are_still_read(writer, redis_url, store, raw, rewritten):
    brief = serving(redis_url, expiry=timedelta(seconds=2))
    publish(writer if rewritten else brief)
    if rewritten:
        write(brief.update("v1"))
    write(writer.update("v1"), [ANN])
    eventually(lambda: writer.records("v1", list(map(digest, USERS))).count(None) == len(USERS) - 1)
    for users in ([USERS[1]], [ANN, USERS[1]]):
        with pytest.raises(VersionUnavailableError, match="expired"):
            store.get_many(users)
    assert store.get(ANN) is not None
    assert not writer.is_complete("v1")


def test_threads_share_a_store(writer, store):
    publish(writer)
    with ThreadPoolExecutor(16) as threads:
        found = list(threads.map(store.get, USERS))
    assert all(np.array_equal(one.vector, vector_of(user)) for user, one in zip(USERS, found, strict=True))


def test_asyncio_twin_gives_the_same_answers(writer, redis_url):
    publish(writer)

    async def read():
        async with AsyncVectorStore.from_url(redis_url, timeout=10) as store:
            found = await asyncio.gather(*map(store.get, USERS[:150]))
            assert all(np.array_equal(one.vector, vector_of(user)) for user, one in zip(USERS, found, strict=False))
            assert [one is None for one in await store.get_many([NOBODY, ANN])] == [True, False]
            assert await store.live_version() == "v1"
            await store.notify_click(ANN)
            with pytest.raises(VersionUnavailableError):
                await store.get(ANN, "v0")

    asyncio.run(read())
    assert list(writer.clicks.take()) == [ANN]


def test_importing_the_client_brings_in_nothing_heavy():
    check = "import sys, longhist.featurestore; print({'torch', 'pyarrow', 'pydantic', 'redis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"

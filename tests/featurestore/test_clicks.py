import asyncio
import time
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import eventually

from longhist.featurestore import Backlog, ClickWatch, StoreWriter, VectorStore


def take_lease(url, seconds=60):
    async def take():
        async with ClickWatch(url) as watch:
            return await watch.take_lease(timedelta(seconds=seconds))

    return asyncio.run(take())


def test_users_stay_until_settled_and_stay_if_they_clicked_again(writer, store):
    for user in ("puid:1", "uniq:ü $(x)", "puid:1", "puid:3"):
        store.notify_click(user)
    taken = writer.clicks.take()
    assert list(taken) == list(writer.clicks.take()) == ["puid:1", "uniq:ü $(x)", "puid:3"]
    store.notify_click("puid:1")
    assert writer.clicks.settle(taken) == 2
    assert list(writer.clicks.take()) == ["puid:1"]


@given(st.lists(st.tuples(st.sampled_from(["click", "take", "settle"]), st.integers(0, 1)), max_size=20))
def test_no_click_is_lost_however_two_runs_interleave(redis_server, steps):
    name = f"clicks{time.time_ns()}"
    store, queue = VectorStore.from_url(redis_server, name), StoreWriter(redis_server, warehouse="", name=name).clicks
    unhandled, runs = {}, {}
    for moment, (action, which) in enumerate(steps):
        if action == "click":
            store.notify_click(f"puid:{which}")
            unhandled[f"puid:{which}"] = moment
        elif action == "take":
            runs[which] = moment, queue.take()
        elif which in runs:
            began, taken = runs[which]
            queue.settle(taken)
            unhandled = {user: clicked for user, clicked in unhandled.items() if clicked > began}
        assert set(queue.take()) == set(unhandled)


def test_backlog_gives_the_count_and_the_wait_since_the_first_click(writer, store):
    assert writer.clicks.backlog() == Backlog(0, None)
    store.notify_click("puid:1")
    time.sleep(0.1)
    store.notify_click("puid:1")
    store.notify_click("puid:2")
    backlog = writer.clicks.backlog()
    assert backlog.users == 2
    assert timedelta(seconds=0.1) <= backlog.oldest < timedelta(minutes=5)


def test_no_id_is_left_once_users_are_settled_or_discarded(writer, store, raw):
    for number in range(1200):
        store.notify_click(f"puid:{number}")
    assert writer.clicks.settle(writer.clicks.take(limit=1199)) == 1199
    assert writer.clicks.discard(["puid:1199", "puid:unknown"]) == 1
    assert not raw.keys("*clicks*")


@pytest.mark.parametrize("user", ["", "x" * 5000, 42, None])
def test_click_by_nobody_is_refused(store, user):
    with pytest.raises(ValueError, match="puid:42"):
        store.notify_click(user)


def test_trigger_fires_once_and_again_when_the_run_has_finished(writer, store, redis_url):
    assert take_lease(redis_url) == 0
    store.notify_click("puid:1")
    assert [take_lease(redis_url), take_lease(redis_url)] == [1, 0]
    with writer.clicks.lease():
        assert take_lease(redis_url) == 0
    assert take_lease(redis_url) == 1


def test_lease_outlasts_a_long_run_but_not_one_that_failed_or_never_started(writer, store, redis_url):
    def long_run_that_fails():
        with writer.clicks.lease(timedelta(seconds=1)):
            time.sleep(1.3)
            assert take_lease(redis_url) == 0
            raise KeyError

    store.notify_click("puid:1")
    with pytest.raises(KeyError):
        long_run_that_fails()
    eventually(lambda: take_lease(redis_url, seconds=0.1))
    eventually(lambda: take_lease(redis_url))

import random
from datetime import timedelta

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.model.inputs.resolution import click_within, resolve

SURFACES = {"feed": "ads", "query": "organic"}

rows = st.fixed_dictionaries(
    {
        "user": st.sampled_from(["puid:1", "puid:2", "uniq:1"]),
        "time": st.integers(0, 8),
        "surface": st.sampled_from(list(SURFACES)),
        "id": st.sampled_from("abcd"),
        "item": st.sampled_from("xyz"),
        "kind": st.sampled_from(["shown", "shown", "clicked", "click"]),
    }
)
logs = st.lists(rows, max_size=25)


def copy(user, time, surface, id, item, kind):
    row = {"user": user, "timestamp": time, "content": time * 1000 + ord(item)}
    if kind == "click":
        return row | {"impression_id": id, "key": -ord(id)}
    row |= {"surface": surface, "event_id": id, "item_id": item, "key": ord(id) * 10 + len(surface)}
    return row | {"clicked_at": time if kind == "clicked" else None}


def timelines(log):
    return resolve(pa.Table.from_pylist([copy(**row) for row in log], COPY_SCHEMA), ["feed"])


def listed(histories):
    found = {}
    for row, time in zip(histories.events.to_pylist(), histories.times, strict=True):
        event = (time, row["surface"], row["item_id"], row["event_id"], row["clicked_at"] is not None)
        found.setdefault(row["user"], []).append(event)
    return found


def by_hand(log, cutoff):
    found = {}
    for user, surface, id in {(row["user"], row["surface"], row["id"]) for row in log if row["kind"] != "click"}:
        named = [row for row in log if (row["user"], row["id"]) == (user, id) and row["time"] < cutoff]
        copies = [row for row in named if row["surface"] == surface and row["kind"] != "click"]
        if copies:
            time, item = min((row["time"], row["item"]) for row in copies)
            clicked = any(row["kind"] == "click" for row in named) or any(row["kind"] == "clicked" for row in copies)
            found.setdefault(user, []).append((time, surface, item, id, clicked and surface == "feed"))
    return {user: sorted(events) for user, events in found.items()}


@given(logs, st.integers(0, 9))
def test_history_is_what_had_happened_strictly_before_the_cutoff(log, cutoff):
    assert listed(timelines(log).before(cutoff)) == by_hand(log, cutoff)


@given(logs, st.integers())
def test_any_order_and_any_repeats_give_the_same_timelines(log, seed):
    rng = random.Random(seed)
    again = log + rng.choices(log, k=len(log))
    rng.shuffle(again)
    assert listed(timelines(again)) == listed(timelines(log))


@given(logs)
def test_order_ignores_clicks(log):
    unclicked = [row | {"kind": "shown"} for row in log if row["kind"] != "click"]
    orders = [
        {user: [event[:4] for event in events] for user, events in listed(timelines(each)).items()}
        for each in (log, unclicked)
    ]
    assert orders[0] == orders[1]


@given(logs, st.integers(1, 9))
def test_encoder_takes_the_newest_whole_events_that_fit(log, budget):
    whole = listed(timelines(log))
    taken = listed(timelines(log).newest(SURFACES, budget))
    for user, events in whole.items():
        while sum(2 if event[1] == "feed" else 1 for event in events) > budget:
            events = events[1:]
        assert taken.get(user, []) == events


@given(logs, st.integers(0, 9), st.integers(), st.booleans())
def test_click_with_no_impression_id_finds_the_latest_impression_of_its_item_in_any_order(log, cutoff, seed, named):
    shown = [row | {"kind": "shown"} for row in log if row["kind"] != "click"]
    clicks = [row for row in log if row["kind"] == "click"]
    expected = listed(timelines(shown).before(cutoff))
    for click in clicks:
        events = expected.get(click["user"], [])
        earlier = [
            at for at, event in enumerate(events) if event[1:3] == ("feed", click["item"]) and event[0] <= click["time"]
        ]
        is_on_feed = not named or click["surface"] == "feed"
        if earlier and is_on_feed and click["time"] < cutoff and click["time"] - events[earlier[-1]][0] <= 3:
            events[earlier[-1]] = (*events[earlier[-1]][:4], True)

    copies = [copy(**row) for row in shown] + [
        {"user": row["user"], "timestamp": row["time"], "item_id": row["item"], "key": -1 - at, "content": 0}
        | {"surface": row["surface"] if named else None, "impression_id": click_within(timedelta(microseconds=3))}
        for at, row in enumerate(clicks)
    ]
    copies = random.Random(seed).sample(copies * 2, 2 * len(copies))
    assert listed(resolve(pa.Table.from_pylist(copies, COPY_SCHEMA), ["feed"]).before(cutoff)) == expected


def test_click_after_cutoff_shows_as_not_clicked():
    shown = {"user": "puid:1", "time": 1, "surface": "feed", "id": "a", "item": "x", "kind": "shown"}
    timeline = timelines([shown, shown | {"time": 5, "kind": "click"}])
    assert [listed(timeline.before(cutoff))["puid:1"][0][-1] for cutoff in (4, 5, 6)] == [False, False, True]


def test_each_user_may_have_their_own_cutoff():
    log = [{"user": user, "time": time, "surface": "feed", "id": id, "item": "x", "kind": "shown"}
           for user in ("puid:1", "puid:2") for time, id in enumerate("abc")]  # fmt: skip
    assert timelines(log).before(np.array([1, 3])).lengths.tolist() == [1, 3]


def test_surfaces_that_the_model_does_not_know_are_left_out():
    log = [{"user": "puid:1", "time": 1, "surface": name, "id": "a", "item": "x", "kind": "shown"} for name in SURFACES]
    assert timelines(log).newest({"query": "organic"}, 100).events["surface"].to_pylist() == ["query"]


@given(st.lists(st.tuples(*(st.sampled_from([None, *values]) for values in ("ab", (1, 2), "xy", "fg"))), max_size=12))
def test_events_of_one_instant_go_by_request_then_position_then_the_other_columns(events):
    def rank(event):
        return [(value is None, value) for value in event]

    rows = [
        {"user": "puid:1", "timestamp": 0, "surface": "feed", "key": key, "content": 0, "event_id": None}
        | {"request_id": request, "position": position, "item_id": item, "item_features": feature and [feature]}
        for key, (request, position, item, feature) in enumerate(events)
    ]
    found = resolve(pa.Table.from_pylist(rows, COPY_SCHEMA), ["feed"]).events.to_pylist()
    order = [(row["request_id"], row["position"], row["item_id"], (row["item_features"] or [None])[0]) for row in found]
    assert order == sorted(events, key=rank)

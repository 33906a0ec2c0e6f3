"""Mappings of logs as products export them. One run reads them all, each source with users of its own."""

import json
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import Project, day

DEVICE = uuid.UUID("5e0f7c1a-93b2-4d68-a1c4-7f20e6b95d33")
SOURCES = """
[sources.requests]
path = "logs/requests.json"
where = "ctx.price > 0"
[sources.requests.columns]
surface = "'feed'"
item_id = "concat('ad', explode(shown).id)"
position = "explode(ranks)"

[sources.shared_id]
path = "logs/shared_id.csv"
columns = { surface = "'feed'", item_id = "explode(split(shown, ' '))" }

[sources.counter]
path = "logs/counter"

[sources.own_id]
path = "logs/own_id.csv"

[sources.typed]
path = "logs/typed"
columns = { surface = "'feed'", position = "ad.slot", text = "ad.title" }

[sources.shown]
path = "logs/shown.csv"

[sources.clicks]
path = "logs/clicks.csv"
clicks_within = "30m"
"""


def request(user, ads, **more):
    shown = {"shown": [{"id": ad} for ad in ads], "ranks": list(range(1, len(ads) + 1))}
    return json.dumps({"timestamp": day(1), "puid": user, "ctx": {"price": 0.5}} | shown | more)


def minute(minutes):
    return day(1 + minutes / 1440)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, redis_server, spark):
    project = Project(tmp_path_factory.mktemp("exports"), redis_server)
    project.configure(SOURCES)
    requests = [request("r", "abc"), request("r2", "d"), request("none", ""), request("uneven", "ab", ranks=[1])]
    project.put("requests.json", "\n".join([*requests, request("free", "ab", ctx={"price": 0}), '{"cut": ']))
    project.put("shared_id.csv", f"timestamp,puid,event_id,shown\n{day(1)},s,request-1,a b\n")
    for number in (1, 2):
        rows = "".join(f"{day(number)},c,feed,{count},ad{number}{count}\n" for count in (1, 2))
        project.put(f"counter/{number}.csv", f"timestamp,puid,surface,event_id,item_id\n{rows}")
    project.put("own_id.csv", f"timestamp,puid,surface,Impression ID,item_id,clicked\n{day(1)},o,feed,9,a,0\n")

    old = {"puid": pa.array([Decimal("42.00"), None]), "uniq_id": pa.array([None, DEVICE.bytes], pa.uuid())}
    old |= {"timestamp": [day(1)] * 2, "ad": [{"slot": 1}] * 2, "device": [{"os": "iOS"}] * 2}
    pq.write_table(pa.table(old), project.put("typed/1.parquet", ""))
    new = old | {"timestamp": [day(2)] * 2, "ad": [{"title": "Hose", "slot": 2}] * 2}
    pq.write_table(pa.table(new), project.put("typed/2.parquet", ""))

    shown = [(0, "a"), (10, "a"), (20, "b"), (100, "a"), (200, "c")]
    project.put(
        "shown.csv", "timestamp,puid,surface,item_id\n" + "".join(f"{minute(m)},w,feed,{ad}\n" for m, ad in shown)
    )
    clicks = [(25, "a"), (26, "a"), (50, "b"), (131, "a"), (199, "c"), (5, "")]
    project.put("clicks.csv", "timestamp,puid,item_id\n" + "".join(f"{minute(m)},w,{ad}\n" for m, ad in clicks))
    return project, project.load(exit_code=1)["failures"], project.timelines()


def test_explode_pairs_its_lists_and_accounts_for_every_row(loaded):
    project, _, timelines = loaded
    assert [(row["item_id"], row["position"]) for row in timelines["puid:r"]] == [("ada", 1), ("adb", 2), ("adc", 3)]
    (read,) = project.warehouse.events.ledger().of_file("requests", "logs/requests.json")
    assert (read.accepted, read.filtered, read.rejected) == (4, 2, 2)


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ("logs/shared_id.csv", 'set event_id = "null"'),
        ("logs/counter/1.csv, logs/counter/2.csv", "map event_id to a column that is unique"),
        ("logs/own_id.csv", 'set event_id = "impression_id"'),
    ],
)
def test_column_that_only_has_an_ids_name_is_refused_with_what_to_set(loaded, files, advice):
    _, failures, timelines = loaded
    assert [advice in failure for failure in failures if failure.startswith(files)] == [True]
    assert (len(failures), timelines.keys() & {"puid:s", "puid:c", "puid:o"}) == (3, set())


@pytest.mark.parametrize("user", ["puid:42", f"uniq:{DEVICE}"])
def test_typed_ids_are_their_usual_text_and_a_struct_may_gain_a_field(loaded, user):
    assert [(row["position"], row.get("text")) for row in loaded[2][user]] == [(1, None), (2, "Hose")]


def test_click_with_no_impression_id_is_on_the_latest_impression_of_its_item(loaded):
    project, _, timelines = loaded
    clicks = [row.get("clicked_at") and row["clicked_at"].isoformat() for row in timelines["puid:w"]]
    assert clicks == [None, minute(25), minute(50), None, None]
    report = project.run("status")
    assert (report["clicks_without_impression"], report["sources"]["clicks"]["rejected_rows"]) == (2, 1)

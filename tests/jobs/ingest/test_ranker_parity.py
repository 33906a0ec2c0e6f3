"""An event must reach the model alike from a log and from the ranker, and must belong to the same user."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from longhist.featurestore.ids import NO_ID, user_of
from longhist.model.inputs.requests import NO_VALUE, event_table, read_column

IDS = [42, 42.0, "42.0", " 7 ", "007", "77.10", "4.2E1", "1e+05", "1e3", -5, 2**63, 1.5, "é", "a:b", *sorted(NO_ID)]
LABELS = ["home", " home", "NA", "none", "null", "", 3, "1.0", True]
TEXTS = ["Red shoes", " padded ", "NA", "null", "", 12, 1.5, True, 'a "b", c\nd']
FEATURES = [
    *({"new": True, "x": None}, {"b": 1.5, "a": ""}, {"a": float("nan")}, {"sizes": [1, None, 2]}, {}),
    *({"new": False, "x": "y"}, {"a": 1, "b": "two"}),
]
LISTS = [["a=1", "a=1", "", None, "b"], [1, True, 1.5], [], "one", ["é"]]
TIMES = [
    *(1767261600, 1767261600.25, 1767261600123, 1767261600123456, 1767261600123456789, "1.7672616E9", " 1767261600 "),
    *(
        "2026-01-01T10:00:00Z",
        "2026-01-01 10:00",
        "2026/01/01 9:05:00 UTC",
        "2026-01-01t10:00:00,5+02:00",
        "2026-01-01",
    ),
    *("2026-01-01 06:00:00.123456789 -0500", "2026-01-01T10:00+01"),
]
VALUES = {
    **dict.fromkeys(["puid", "request_id", "item_id"], IDS),
    **dict.fromkeys(["page", "device"], LABELS),
    **dict.fromkeys(["text", "query"], TEXTS),
    "timestamp": TIMES,
    "clicked": [0, 1, True, False, "Yes", " no", "T", 1.0, "0.0", "", "NA"],
    "position": [1, "2", 3.0, " 4 ", "", "NA"],
    "context_features": FEATURES,
    "item_features": LISTS,
    "text_embedding": [[0.5, 1], [1e-3, -2, 3]],
}


def any_event(rng, number):
    event = {name: rng.choice(values if name == "timestamp" else [*values, None]) for name, values in VALUES.items()}
    return event | {"surface": "feed", "uniq_id": rng.choice([1, "d", 2.0]), "event_id": f"event-{number}"}


def as_cells(event):
    """What a CSV can hold of it."""
    lists = {name: json.dumps(event[name]) for name in ("item_features", "text_embedding") if type(event[name]) is list}
    return {name: json.dumps(value) if type(value) is bool else value for name, value in (event | lists).items()} | {
        "context_features": None
    }


def test_any_event_is_read_alike_by_ingest_and_by_the_ranker(project):
    rng = random.Random(0)
    in_json = [any_event(rng, number) for number in range(400)]
    in_csv = [as_cells(any_event(rng, number)) for number in range(400, 800)]
    in_parquet = [
        {"timestamp": TIMES[0], "surface": "feed", "event_id": f"typed-{at}", "puid": user, "item_id": item}
        | {"uniq_id": 1.0, "context_features": {"new": new, "x": None}}
        for at, (user, item, new) in enumerate(
            [(b"42", 3.0, True), (bytes(range(200, 216)), 0.5, False), (bytes(16), None, None)]
        )
    ]
    project.put("a.json", "\n".join(map(json.dumps, in_json)))
    with project.put("a.csv", "").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(in_csv[0]))
        writer.writeheader()
        writer.writerows(in_csv)
    table = pa.Table.from_pylist(in_parquet).drop_columns("context_features")
    features = pa.array([list(row["context_features"].items()) for row in in_parquet], pa.map_(pa.string(), pa.bool_()))
    pq.write_table(table.append_column("context_features", features), project.put("a.parquet", ""))
    assert project.load()["rejected"] == 0

    stored = {row["event_id"]: row | {"user": user} for user, rows in project.timelines().items() for row in rows}
    events = [*in_json, *in_csv, *in_parquet]
    for event, row, clicked in zip(
        events, event_table(events).to_pylist(), read_column(events, "clicked"), strict=True
    ):
        row |= {"user": user_of(event["puid"], event["uniq_id"]), "clicked_at": row["timestamp"] if clicked else None}
        found = stored[row["event_id"]]
        assert found == {name: value for name, value in row.items() if value is not None}, event
    assert NO_VALUE == NO_ID


def test_blank_cell_is_null_to_a_mapping_as_it_is_in_json(project):
    project.configure("[sources.log]\npath = 'logs'\ncolumns = { text = \"coalesce(title, 'untitled')\" }")
    project.put("a.csv", f"timestamp,puid,surface,title\n{TIMES[0]},csv,feed,\n")
    project.put("a.json", json.dumps({"timestamp": TIMES[0], "puid": "json", "surface": "feed", "title": None}))
    project.load()
    assert [rows[0].get("text") for rows in project.timelines().values()] == ["untitled"] * 2

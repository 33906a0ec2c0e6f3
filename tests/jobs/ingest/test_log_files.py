"""Logs as people have them: each gives the same events as a clean file, or a message that names it and the cause."""

import gzip
import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from project import Project, day, event

CLEAN = (
    "timestamp,puid,surface,item_id,clicked,text\n"
    '2026-01-01T10:00:00Z,USER,feed,007,1,"Café, ""hot""\nand cold"\n'
    "2026-01-01T11:00:00Z,USER,query,,,tea\n"
)
EXPECTED = [
    {
        "timestamp": datetime(2026, 1, 1, 10, tzinfo=UTC),
        "surface": "feed",
        "item_id": "007",
        "text": 'Café, "hot"\nand cold',
        "clicked_at": datetime(2026, 1, 1, 10, tzinfo=UTC),
    },
    {"timestamp": datetime(2026, 1, 1, 11, tzinfo=UTC), "surface": "query", "text": "tea"},
]
HEADER, BODY = CLEAN.split("\n", 1)
RECORDS = [
    {
        "timestamp": 1767261600,
        "puid": "USER",
        "surface": "feed",
        "item_id": "007",
        "clicked": True,
        "text": EXPECTED[0]["text"],
    },
    {"timestamp": "2026-01-01T11:00:00Z", "puid": "USER", "surface": "query", "text": "tea", "extra": {"a": [1]}},
]


def delimited(by):
    return CLEAN.replace(",", by).replace(f"Café{by}", "Café,")


def times(first, second):
    return CLEAN.replace("2026-01-01T10:00:00Z", first).replace("2026-01-01T11:00:00Z", second)


SAME = {
    "clean.csv": CLEAN,
    "semicolons.csv": delimited(";"),
    "tabs.csv": delimited("\t"),
    "tabs.tsv": delimited("\t"),
    "pipes.txt": delimited("|"),
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "no final newline.csv": CLEAN.rstrip(),
    "header case [1].CSV": "Timestamp, PUID ,Surface,Item ID,Clicked,Text\n" + BODY,
    "title.csv": "Export of the ad log, January\n\n" + CLEAN,
    "excel-hint.csv": "sep=;\n" + delimited(";"),
    "blank-lines.csv": f"\n{HEADER}\n\n  \n{BODY},,,,,\n\n",
    "padded.csv": CLEAN.replace("USER,feed,007,1", " USER , feed, 007 , 1"),
    "reordered.csv": (
        "text,new,clicked,item_id,surface,puid,timestamp\n"
        '"Café, ""hot""\nand cold",a,yes,007,feed,USER,2026-01-01 10:00\ntea,b,no,null,query,USER,2026-01-01 11:00\n'
    ),
    "true.csv": CLEAN.replace("007,1,", "007,TRUE,"),
    "float.csv": CLEAN.replace("007,1,", "007,1.0,"),
    "offsets.csv": times("2026-01-01T12:00+02:00", "2026-01-01 06:00:00.000 -0500"),
    "slashes.csv": times("2026/01/01 10:00:00", "2026-01-01 11:00:00 UTC"),
    "epochs.csv": times("1767261600", "1767265200000"),
    "fine-epochs.csv": times("1767261600000000", "1767265200000000000"),
    "dt=2026-01-01/_part.csv": CLEAN,
    "zipped.csv.gz": CLEAN,
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "glued.json": "".join(map(json.dumps, RECORDS)),
    "fraction.json": "\n".join(map(json.dumps, [RECORDS[0] | {"timestamp": 1767261600.0}, RECORDS[1]])),
    "_dt=2026-01-01/part.csv": CLEAN,
    "zipped.json.gz": "\ufeff" + "\r\n".join(map(json.dumps, RECORDS)),
}
IDS = ["9007199254740993", "-5", "0042", "пользователь", "a:b", "{x}", "*", "$(id)", "1e3", "Nan", "77.10"]

GOOD = "".join(f"{day(1)},u,feed,{number},0,x\n" for number in range(2000))
REFUSED = {
    "swappable.csv": (times("01/02/2026 10:00", "02/01/2026 11:00"), "timestamp_format"),
    "compact.csv": (times("202601011000", "202601011100"), "before 1980"),
    "cut.csv.gz": (gzip.compress(f"{HEADER}\n{GOOD}".encode())[:-600], "cut off"),
    "open-quote.csv": (f'{HEADER}\n{day(1)},u,feed,1,0,"a 5 inch\n{GOOD}', "quote is opened and not closed"),
    "open-quote-midrow.csv": (f'{HEADER}\n{GOOD}{day(1)},u,feed,"1,0,x\n{GOOD}', "quote is opened and not closed"),
    "utf16.csv": (CLEAN.encode("utf-16"), "`encoding`"),
    "latin.csv": (f"{HEADER}\n{day(1)},u,feed,1,0,Café\n".encode("cp1252"), "`encoding`"),
    "headless.csv": (GOOD, "no timestamp"),
    "twice.csv": (CLEAN.replace("item_id", "PUID"), '2 columns named "puid"'),
    "array.json": (json.dumps(RECORDS, indent=1), "not JSON Lines"),
    "mystery.dat": (CLEAN, "Set `format`"),
    "broken.parquet": ("PAR1 and no more", "damaged"),
    "huge-row.csv": (f"{HEADER}\n{day(1)},u,feed,1,0,{'x' * 5_000_000}\n", "over 2,000,000 characters"),
    "dirty.csv": (f"{HEADER}\n{GOOD[: GOOD.index(',500,')]},0,0,x\n" + f"{day(1)},u,banner,1,0,x\n" * 10, "[surfaces]"),
}
BAD_ROWS = {
    f"{day(1)},,feed,1,0,x": ("no puid or uniq_id", ""),
    f"{day(1)},NA,feed,1,0,x": ("no puid or uniq_id", "NA"),
    f"{day(1)},1.23457E+11,feed,1,0,x": ("a floating-point puid that has lost digits", "1.23457E+11"),
    "2026,b,feed,1,0,x": ("no timestamp that can be read", "2026"),
    "2026-02-30,b,feed,1,0,x": ("no timestamp that can be read", "2026-02-30"),
    "2999-01-01,b,feed,1,0,x": ("a timestamp over a day in the future", "2999-01-01"),
    f"{day(1)},b,feed,1,maybe,x": ("a clicked value that is not 0/1, true/false or yes/no", "maybe"),
    f"{day(1)},b,feed,1,0,{'x' * 70_000}": ("over 65,536 characters of text", "x" * 200),
    "too,few": ("more or fewer fields than the header's 6", "too,few"),
}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, redis_server, spark):
    """Every file in one run, each with a user of its own."""
    project = Project(tmp_path_factory.mktemp("my logs [2026]"), redis_server)
    for name, content in SAME.items():
        content = content.replace("USER", name).encode()
        project.put(name, gzip.compress(content) if name.endswith(".gz") else content)
    for name, (content, _) in REFUSED.items():
        project.put(name, content)
    for name, content in {"empty.csv": "", "empty.csv.gz": gzip.compress(b""), "header.csv": HEADER}.items():
        project.put(name, content)
    for name in ("_SUCCESS", ".clean.csv.crc", "_temporary/part.csv", "next.csv.tmp"):
        project.put(name, "not a log")
    project.put("ids.csv", HEADER + "\n" + "".join(f"{day(1)},{id},feed,{id},0,x\n" for id in IDS))
    project.put("ids.jsonl", f'{{"timestamp": "{day(2)}", "puid": {IDS[0]}, "surface": "feed", "item_id": {2**80}}}')
    project.put("nan.jsonl", json.dumps(RECORDS[1] | {"puid": float("nan"), "uniq_id": "d"}))
    project.put("bad-rows.csv", "\n".join([HEADER, f"{day(1)},b,feed,ok,0,x", *BAD_ROWS]))
    typed = {
        "timestamp": pa.array([1767398400 * 10**9 + 1], pa.timestamp("ns")),
        "surface": pa.array(["feed"]).dictionary_encode(),
    }
    pq.write_table(
        pa.table(typed | {"puid": pa.array([int(IDS[0])], pa.uint64()), "item_id": [3.0]}),
        project.put("ids.parquet", ""),
    )
    return project, project.load(exit_code=1), project.timelines()


@pytest.mark.parametrize("name", SAME)
def test_file_reads_the_same_as_a_clean_one(loaded, name):
    assert loaded[2].get(f"puid:{name}") == EXPECTED


@pytest.mark.parametrize("name", REFUSED)
def test_misread_file_is_refused_by_name_and_cause(loaded, name):
    (failure,) = [failure for failure in loaded[1]["failures"] if f"logs/{name}" in failure]
    assert REFUSED[name][1] in failure


def test_nothing_of_a_refused_file_lands_and_nothing_else_is_refused(loaded):
    project, _, timelines = loaded
    states = {delivery.file.removeprefix("logs/"): delivery for delivery in project.warehouse.events.ledger()}
    assert {name for name, delivery in states.items() if delivery.state == "refused"} == set(REFUSED)
    assert (states["dirty.csv"].rows, states["dirty.csv"].rejected) == (511, 511)
    assert not {"puid:u", "puid:USER"} & timelines.keys()
    assert states["header.csv"].rows == states["empty.csv"].rows == 0
    assert "_SUCCESS" not in states


def test_ids_stay_as_typed_and_a_number_is_the_same_user_as_its_text(loaded):
    items = {id: [row["item_id"] for row in loaded[2][f"puid:{id}"]] for id in IDS}
    assert items == {id: [id] for id in IDS} | {IDS[0]: [IDS[0], str(2**80), "3"]}


def test_nan_in_json_is_nobodys_id(loaded):
    assert loaded[2]["uniq:d"] == EXPECTED[1:]


def test_rejected_row_is_recorded_with_its_file_reason_and_value(loaded):
    project, _, timelines = loaded
    rejects = [row for row in project.rejects().to_pylist() if row["file"] == "logs/bad-rows.csv"]
    assert sorted((row["reason"], row["value"]) for row in rejects) == sorted(BAD_ROWS.values())
    assert [row["item_id"] for row in timelines["puid:b"]] == ["ok"]


def test_sources_keep_their_own_time_zone_format_and_encoding(project):
    project.put("berlin.csv", "timestamp,puid\n2026-07-01 12:00:00,1\n2026-07-01T12:30:00Z,1\n1782910800,1\n")
    project.put("tokyo.csv", "at,puid,text\n02/07/2026 09:00,1,é\n".encode("utf-16"))
    project.configure("""
        [sources.berlin]
        path = "logs/berlin.csv"
        timezone = "Europe/Berlin"
        columns = { surface = "'query'" }
        [sources.tokyo]
        path = "logs/t*.csv"
        timezone = "Asia/Tokyo"
        encoding = "utf-16"
        timestamp_format = "dd/MM/yyyy HH:mm"
        columns = { surface = "'query'", timestamp = "at" }""")
    project.load()
    events = project.timelines()["puid:1"]
    assert [f"{row['timestamp']:%d %R}" for row in events] == ["01 10:00", "01 12:30", "01 13:00", "02 00:00"]
    assert events[-1]["text"] == "é"


def test_nested_json_folders_lists_and_filters_are_mapped(project):
    def line(user, price, **more):
        return json.dumps({"at": day(1), "who": {"id": user}, "price": price, "bot": False} | more) + "\n"

    first = (
        line(1, 0.5, ad={"tags": ["a=1", None, "b=2"], "rank": 2, "vector": [0.5, 1]})
        + line(2, 0)
        + line(3, 9, bot=True)
    )
    project.put("kind=feed/1.jsonl", first + "{broken\n" + line(4, "1,5") + line(5, 1, ad={"vector": [float("nan")]}))
    project.put("kind=query/2.jsonl", line(6, 1))
    project.configure("""
        [sources.log]
        path = "logs/**/*.jsonl"
        where = "price > 0 and not bot"
        [sources.log.columns]
        timestamp = "at"
        uniq_id = "who.id"
        surface = "kind"
        position = "ad.rank"
        item_features = "ad.tags"
        text_embedding = "ad.vector"
    """)
    report = project.load()
    assert (report["accepted"], report["filtered"], report["rejected"]) == (2, 2, 3)
    details = {"position": 2, "item_features": ["a=1", "b=2"], "text_embedding": [0.5, 1.0]}
    at = {"timestamp": datetime.fromisoformat(day(1))}
    assert project.timelines() == {
        "uniq:1": [at | {"surface": "feed"} | details],
        "uniq:6": [at | {"surface": "query"}],
    }


def test_column_added_mid_month_is_blank_before_but_a_lost_label_is_refused(project):
    project.configure('[sources.log]\npath = "logs"\ncolumns = { page = "tab", clicked = "hit" }')
    project.put("1.csv", f"timestamp,puid,surface,hit\n{day(1)},1,feed,0\n")
    project.put("2.csv", f"timestamp,puid,surface,hit,tab\n{day(2)},1,feed,0,home\n")
    project.put("3.csv", f"timestamp,puid,surface,hits,tab\n{day(3)},1,feed,1,home\n")
    (failure,) = project.load(exit_code=1)["failures"]
    assert failure.startswith('logs/3.csv: it has no column "hit"')
    assert [row.get("page") for row in project.timelines()["puid:1"]] == [None, "home"]


def test_delta_table_is_read_without_its_deleted_rows_and_never_from_inside(project):
    folder = project.folder / "logs/table"
    write_deltalake(
        folder, pa.Table.from_pylist([event("1", 1, "kept"), event("1", 2, "gone")]), partition_by=["surface"]
    )
    DeltaTable(folder).delete("item_id = 'gone'")
    project.configure('[sources.log]\npath = "logs/table/*/*.parquet"')
    assert "inside a Delta table" in project.fail("ingest", exit_code=2)
    project.configure('[sources.log]\npath = "logs/table"')
    project.load()
    assert project.items("puid:1") == ["kept"]


def test_glob_inside_an_iceberg_table_is_refused(project):
    project.put("table/metadata/v1.metadata.json", "{}")
    project.put("table/data/day=1/0.parquet", "")
    project.configure('[sources.log]\npath = "logs/table/data/*/*.parquet"')
    assert "inside an Iceberg table" in project.fail("ingest", exit_code=2)


def test_file_that_was_still_being_written_ends_as_if_it_had_been_read_whole(project):
    whole = f"timestamp,puid,surface,item_id\n{day(1)},1,feed,first\n{day(2)},1,feed,second\n{day(3)},1,feed,third\n"
    project.put("log.csv", whole[: whole.index("cond")])
    project.load()
    project.put("log.csv", whole)
    project.load()
    assert project.items("puid:1") == ["first", "second", "third"]


def test_time_a_little_ahead_of_our_clock_is_accepted(project):
    project.log("log.csv", [event("1", 0) | {"timestamp": (datetime.now(UTC) + timedelta(hours=3)).isoformat()}])
    assert project.load()["accepted"] == 1

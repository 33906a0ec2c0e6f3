import os
import random
import shutil
from pathlib import Path

import pytest
from project import Project, crowd, day, event

from longhist.jobs.ingest.logs import log_file
from longhist.jobs.ingest.mapping import frames, job

SHARED = Path(__file__).parents[4] / "shared/data"


def random_rows(rng):
    rows = []
    for _ in range(150):
        user, when = rng.choice("123"), rng.randrange(12) / 2
        kind = rng.choice(["named", "unnamed", "click"])
        if kind == "click":
            rows.append({"timestamp": day(when), "puid": user, "impression_id": rng.choice("abcdefgh")})
        else:
            named = {"event_id": rng.choice("abcdefgh")} if kind == "named" else {}
            more = {"surface": rng.choice(["feed", "query"]), "clicked": rng.choice([0, 0, 1])}
            rows.append(event(user, when, rng.choice("xy"), **named, **more))
    return rows


@pytest.mark.parametrize("seed", range(2))
def test_any_split_into_files_and_runs_gives_the_same_timelines(project, tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng)
    project.log("all.csv", rows)
    project.load()

    other = Project(tmp_path / "other", project.redis_url)
    rows += rng.choices(rows, k=60)
    rng.shuffle(rows)
    for run in range(3):
        for file in range(2):
            other.log(f"{rng.random()}.csv", rows[2 * run + file :: 6])
        other.load()
    assert other.timelines() == project.timelines()
    other.run("upkeep")
    assert other.timelines() == project.timelines()


def test_copies_clicks_and_identities_resolve_as_documented(project):
    project.log(
        "shown.csv",
        [
            event("1", 2, "later copy", event_id="a", clicked=1),
            event("1", 1, "earliest", event_id="a"),
            event("1", 1.5, "other surface", event_id="a", surface="query"),
            event("1", 3, "unnamed", clicked=0),
            event("1", 3, "unnamed", clicked=1),
            event("1", 4, "clicked a week on", event_id="b"),
            event("1", 5, "clicked before", event_id="c", uniq_id="shared"),
            event("", 6, "on a device", event_id="b", uniq_id="shared"),
        ],
    )
    project.put("clicks.csv", f"timestamp,puid,impression_id,clicked\n{day(11)},1,b,0\n{day(4.9)},1,c,0\n")
    shutil.copy(project.folder / "logs/shown.csv", project.folder / "logs/delivered again.csv")
    report = project.load()
    assert (report["rows"], report["accepted"], report["duplicates"]) == (18, 8, 10)
    found = [
        (row["item_id"], row.get("clicked_at") and row["clicked_at"].isoformat())
        for row in project.timelines()["puid:1"]
    ]
    assert found == [
        ("earliest", day(2)),
        ("other surface", None),
        ("unnamed", day(3)),
        ("clicked a week on", day(11)),
        ("clicked before", day(5)),
    ]
    assert project.timelines()["uniq:shared"][0].keys() == {"timestamp", "surface", "event_id", "item_id"}
    history = project.run("inspect", "puid:1", "--cutoff", day(5))["events"]
    assert [(row["puid"], row["clicked"]) for row in history] == [("1", True), ("1", False), ("1", True), ("1", False)]
    assert project.run("inspect", "puid:nobody")["events"] == []


def test_only_new_or_changed_files_are_read_and_merged_even_after_a_move(project, tmp_path):
    project.log("1.csv", [event("1", 1, "a"), event("1", 2, "b")])
    project.load()
    project.log("2.csv", [event("1", 0.5, "late")])
    os.utime(project.folder / "logs/1.csv", (0, 0))
    assert project.run("ingest")["rows"] == 1
    assert project.run("merge")["rows"] == 1
    moved = Project(Path(shutil.move(project.folder, tmp_path / "moved")), project.redis_url)
    version = moved.warehouse.timelines.pin().version
    assert moved.load()["rows"] == 0
    assert moved.warehouse.timelines.pin().version == version
    assert moved.items("puid:1") == ["late", "a", "b"]


def test_moving_the_config_reads_nothing_again_and_undoes_no_retraction(project):
    days = ["--from", "2026-01-02", "--to", "2026-01-02"]
    project.log("good.csv", [event("1", 1, "wrong")])
    project.log("bots.csv", [event("bot", 1)])
    project.load()
    project.run("backfill", *days, "--retract", "bots.csv")
    for folder, up in (("conf/prod", "../.."), ("logs", ".."), ("..", project.folder.name)):
        project.file = project.folder / folder / "longhist.toml"
        project.file.parent.mkdir(parents=True, exist_ok=True)
        path = "*.csv" if folder == "logs" else f"{up}/logs/*.csv"
        project.configure(f'[sources.log]\npath = "{path}"', top=f'warehouse = "{up}/warehouse"')
        assert project.run("status")["sources"]["log"]["unread_files"] == 0
        assert project.load()["files"] == 0
    project.log("good.csv", [event("1", 1, "mended")])
    project.run("backfill", *days, "--retract", "bots.csv")
    assert (list(project.timelines()), project.items("puid:1")) == (["puid:1"], ["mended"])


def test_ledger_of_format_1_follows_a_config_that_has_moved(tmp_path, redis_url):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/format-1", tmp_path, dirs_exist_ok=True)
    project = Project(tmp_path / "conf", redis_url)
    project.configure('[sources.log]\npath = "../logs"', top='warehouse = "../warehouse"')
    assert project.load()["files"] == 0


def test_large_files_are_split_and_spread_over_partitions(project, monkeypatch):
    monkeypatch.setattr(log_file, "TASK_BYTES", 4000)
    monkeypatch.setattr(frames, "TASK_BYTES", 4000)
    monkeypatch.setattr(job, "PARTITION_BYTES", 4000)
    rows = crowd(40)
    project.log("a.csv", [*rows, *rows[:50], event("bad", 1, surface="?")])
    report = project.load()
    assert (report["accepted"], report["duplicates"], report["rejected"]) == (200, 50, 1)
    assert len(project.warehouse.events.table.snapshot().of("event")) > 2
    assert sum(rows for _, rows in project.warehouse.events.ledger().landed[0].hours) == 200


def test_catalog_is_joined_as_it_is_when_the_log_is_read_and_never_doubles_an_event(project):
    catalog = project.folder / "items.csv"
    project.configure("""[sources.log]
        path = "logs"
        catalog = { path = "items.csv", columns = { item_id = "id", text = "upper(title)" } }""")
    project.log("1.csv", [event("1", 1, "a"), event("1", 2, "a", text="own"), event("1", 3, "unlisted")])
    assert "items.csv, is missing" in project.fail("ingest")
    catalog.write_text("id,title\na,old\na,old\n")
    project.load()
    catalog.write_text("id,title\na,new\n")
    project.log("2.csv", [event("1", 4, "a"), event("1", 1, "a")])
    project.load()
    assert [row.get("text") for row in project.timelines()["puid:1"]][1:] == ["own", None, "NEW"]


def test_missing_column_gives_one_message_and_the_mended_mapping_loses_nothing(project):
    project.put("1.csv", f"timestamp,user_id,surface,impression_id\n{day(1)},1,feed,a\n")
    project.put("2.csv", f"timestamp,user_id,surface,impression_id\n{day(2)},1,feed,b\n")
    project.configure('[sources.log]\npath = "logs"\ncolumns = { puid = "userid" }')
    report = project.load(exit_code=1)
    assert (report["rejected"], report["failures"]) == (
        2,
        [
            'logs/1.csv, logs/2.csv: it has no column "userid". Did you mean "user_id"?\n'
            "Mend sources.log.columns.puid in longhist.toml."
        ],
    )
    project.configure('[sources.log]\npath = "logs"\ncolumns = { puid = "user_id", event_id = "impression_id" }')
    assert project.load()["accepted"] == 2
    assert [row["event_id"] for row in project.timelines()["puid:1"]] == ["a", "b"]


def test_refused_file_fails_every_run_but_the_other_files_reach_redis(project):
    project.serve()
    project.log("good.csv", [event("1", 1)])
    project.log("bad.csv", [event("2", 1) | {"timestamp": "27/04/22 9h15"}])
    for _ in range(2):
        assert 'logs/bad.csv: 1 of 1 rows have no timestamp that can be read (such as "27/04/22 9h15")' in project.fail(
            "refresh"
        )
        assert project.store.get("puid:1") is not None
    assert len(project.rejects()) == 1
    project.run("backfill", "--from", "2026-01-01", "--to", "2026-01-01", "--retract", "bad.csv")
    project.run("refresh")


def test_missing_java_gives_one_message_and_loses_nothing(project):
    project.log("1.csv", [event("1", 1)])
    process = project.spawn("ingest", PATH="", JAVA_HOME="")
    _, errors = process.communicate()
    assert process.returncode == 1
    assert "Spark needs Java 17 or later" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert project.load()["accepted"] == 1


@pytest.mark.skipif(not SHARED.exists(), reason="the public logs are not at ../shared/data")
@pytest.mark.parametrize(
    ("name", "events", "clicks", "users"), [("kuairand", 222_444, 100_008, 25_156), ("movielens", 104_519, 48_580, 610)]
)
def test_public_logs_give_their_published_counts(project, name, events, clicks, users):
    shutil.copytree(SHARED / name, project.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    project.folder.chmod(0o755)
    assert project.load()["accepted"] == events
    chunks = list(project.warehouse.timelines.pin().scan())
    assert sum(len(chunk.events) for chunk in chunks) == events
    assert sum(len(chunk.events["clicked_at"].drop_null()) for chunk in chunks) == clicks
    assert sum(map(len, chunks)) == users

"""What a job reads and holds follows its work, whatever the tables have in them."""

import uuid
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from project import START, Project, day

from longhist.jobs.ingest import merge
from longhist.jobs.warehouse import compaction, erasures, newest, parquet, slots
from longhist.jobs.warehouse.erasures import StoredErasures
from longhist.jobs.warehouse.events import COPY_SCHEMA
from longhist.jobs.warehouse.ledger import Delivery
from longhist.jobs.warehouse.parquet import Folder, scan
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.model.inputs.history import HOUR, to_micros

BOT, NEIGHBOUR = "puid:plumless", "puid:buckeroo"  # they share a slot


@pytest.fixture
def project(tmp_path, redis_url):
    return Project(tmp_path, redis_url)


def rows_of(user, hours, **more):
    keys = [hash((int(slots.of([user[::-1]])[0]), hour)) for hour in hours]
    columns = {"slot": slots.of([user] * len(hours)), "user": [user] * len(hours), "surface": ["feed"] * len(hours)}
    columns |= {"timestamp": [to_micros(START) + int(hour * HOUR) for hour in hours], "key": keys, "content": keys}
    columns |= {"event_id": [str(key) for key in more.get("key", keys)]} | more
    return pa.table([columns.get(field.name, pa.nulls(len(hours))) for field in COPY_SCHEMA], schema=COPY_SCHEMA)


def deliver(warehouse, *parts):
    batch, rows = uuid.uuid4().hex[:16], pa.concat_tables(parts).sort_by("slot")
    delivery = len(warehouse.events.ledger().rows)
    rows = rows.drop_columns("delivery").append_column("delivery", [[delivery] * len(rows)])
    origin = {"source": "log", "file": batch, "size": 0, "modified_at": 0, "content": "", "mapping": "", "shape": {}}
    files = warehouse.events.table.folder("event", COPY_SCHEMA, batch).write([rows])
    warehouse.events.append(batch, files, [Delivery(id=delivery, read_at=0, hours=[(1, 2), (3, 4)], **origin)])


def make_small(patch):
    patch.setattr(parquet, "ROW_GROUP_ROWS", 50)
    patch.setattr(parquet, "CHUNK_BYTES", 30_000)
    patch.setattr(newest, "KEPT_ROWS", 40)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 4), st.sampled_from([1, 100]))
def test_scan_hands_over_a_large_slot_and_gives_every_other_row_once(tmp_path_factory, seed, files, chunk_rows):
    rng, schema = np.random.default_rng(seed), pa.schema({"slot": pa.int64()})
    large = rng.choice([*range(8), slots.SLOTS - 1], 3, replace=False)
    runs = [np.sort(np.r_[rng.integers(0, 10, 30), rng.choice(large, 2000)]) for _ in range(files)]
    folder = Folder(str(tmp_path_factory.mktemp("scan")), "kind=x", schema)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "ROW_GROUP_ROWS", 20)
        patch.setattr(parquet, "LARGE_SLOT_ROWS", 60)
        written = [file for run in runs for file in folder.write([pa.table({"slot": run})])]
        chunks = scan(
            (written, schema), chunk_rows=chunk_rows, read_large=lambda slot: [[pa.table({"slot": slot[0][:1]})]]
        )
        found = [slot for (rows,) in chunks for slot in sorted(rows["slot"].to_pylist())]
    assert found == sorted([*large, *(slot for run in runs for slot in run if slot not in large)])


@settings(max_examples=5)
@given(st.integers(0, 2**32))
def test_newest_rows_of_a_bot_hold_its_history_at_any_cutoff(tmp_path_factory, seed):
    rng, project = np.random.default_rng(seed), Project(tmp_path_factory.mktemp("bot"), "")
    last_hour = int(rng.integers(1, 320))
    assert len(set(slots.of([BOT, NEIGHBOUR]))) == 1
    with pytest.MonkeyPatch.context() as patch:
        make_small(patch)
        for _ in range(3):  # with shared instants, and with copies of an event that lie far apart
            keys, hours = rng.choice(3000, 500, False), rng.integers(0, 300, 500)
            clicked = keys[np.argsort(abs(hours - last_hour))[:12]]
            events = rows_of(BOT, hours.tolist(), key=keys, content=keys)
            clicks = rows_of(BOT, rng.uniform(0, 300, 12).tolist(), impression_id=clicked.astype(str))
            deliver(project.warehouse, events, clicks, rows_of(NEIGHBOUR, [rng.random()]), rows_of("puid:1", [1]))
            project.run("merge")
        pinned, cutoff = project.warehouse.timelines.pin(), to_micros(START) + last_hour * HOUR
        read = pinned.of([BOT, NEIGHBOUR], cutoff)
    whole = pinned.of([BOT, NEIGHBOUR])
    assert len(read.events) <= 43 < 1000 < len(whole.events)
    found, expected = (each.before(cutoff).newest({"feed": "ads"}, 20).events for each in (read, whole))
    assert found.to_pylist() == expected.to_pylist()


def test_no_scheduled_job_holds_a_bot_whole_and_datasets_still_have_all_of_it(project, monkeypatch):
    project.configure(sources="", model="max_tokens = 16")
    deliver(project.warehouse, rows_of("puid:1", [1, 2]))
    project.run("merge")
    project.serve("--cutoff", day(1))
    make_small(monkeypatch)
    held, resolve, order = [], PinnedTimelines.resolve, merge.in_timeline_order
    monkeypatch.setattr(PinnedTimelines, "resolve", lambda *given: held.append(len(given[1])) or resolve(*given))
    monkeypatch.setattr(merge, "in_timeline_order", lambda rows: held.append(len(rows)) or order(rows))

    deliver(project.warehouse, rows_of(BOT, np.linspace(24, 96, 3000).tolist()), rows_of(NEIGHBOUR, [30]))
    assert project.run("merge")["rows"] == 3001
    assert project.run("encode", "--cutoff", day(2))["encoded"] == 2
    project.run("publish")
    assert timedelta(0) < START + timedelta(2) - project.store.get(BOT).last_event_at < timedelta(minutes=2)
    assert project.run("audit")["matched"] == 3
    assert project.run("status")["models"].popitem()[1]["coverage"] == 1
    assert max(held) < 500
    assert project.run("histories", "--out", project.folder / "all.parquet")["events"] == 3003


def test_wide_rows_that_come_together_are_spread_over_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 100_000)
    rows = pa.table({"slot": range(5000), "text": ["x" * 10_000 * (n < 100) for n in range(5000)]})
    (file,) = Folder(str(tmp_path), "kind=x", rows.schema).write([rows])
    groups = list(file.row_groups(rows.column_names))
    assert pa.concat_tables(groups) == rows
    assert max(group.nbytes for group in groups) < 200_000


def test_merge_and_refreshes_read_the_ledger_entries_of_only_new_batches(project, monkeypatch):
    for number in range(3):
        deliver(project.warehouse, rows_of(f"puid:{number}", [1]))
        project.run("merge")
    project.serve("--cutoff", day(1))
    deliver(project.warehouse, rows_of("puid:new", [2]))
    entries = set()

    def noting(read):
        def noted(*arguments):
            rows = read(*arguments)
            entries.update(rows["delivery"].to_pylist() if "entry" in rows.column_names else ())
            return rows

        return noted

    for name in ("read", "read_row_group"):
        monkeypatch.setattr(pq.ParquetFile, name, noting(getattr(pq.ParquetFile, name)))
    project.run("merge")
    project.store.notify_click("puid:new")
    assert project.run("refresh", "--clicks")["encoded"] == 1
    project.run("forget", "puid:0")
    assert entries == {3}


def test_ledger_entry_is_written_back_as_it_was_read():
    origin = {"size": 0, "modified_at": 0, "content": "", "mapping": "", "read_at": 0, "file": '"hours": [].csv'}
    for hours in ([], [(1, 2), (3, 4)]):
        entry = Delivery(id=1, source="log", shape={"hours": ["text"]}, hours=hours, **origin).to_entry()
        read = Delivery.from_entry(entry, {})
        assert (read.to_entry(), list(read.hours), len(read.hours)) == (entry, hours, len(hours))


@pytest.mark.parametrize("few", [0, 1000])
def test_commands_about_one_user_load_nobody_elses_erasure(project, monkeypatch, few):
    deliver(project.warehouse, rows_of("puid:1", [1]))
    project.run("merge")
    project.warehouse.erasures.add([f"puid:gone{number}" for number in range(100)], datetime.now(UTC))
    project.serve()
    monkeypatch.setattr(erasures, "ROW_GROUP_ROWS", few)
    loaded, load = [], StoredErasures.load
    monkeypatch.setattr(StoredErasures, "load", lambda *given: loaded.append(load(*given)) or loaded[-1])
    project.store.notify_click("puid:1")
    project.run("refresh", "--clicks")
    project.run("inspect", "puid:1")
    assert {len(each.rows) for each in loaded} == {0}
    assert len(project.warehouse.erasures.load(slots.around(["puid:gone7"])).rows) == 1


def test_daily_run_after_many_small_merges_finds_their_users_without_opening_their_files(project, monkeypatch):
    deliver(project.warehouse, *(rows_of(f"puid:{number}", [1]) for number in range(20)))
    project.run("merge")
    project.serve("--cutoff", day(1))
    for number in range(8):
        deliver(project.warehouse, rows_of(f"puid:{number}", [2]))
        project.run("merge")
    opened, open_file = set(), parquet.DataFile.open
    monkeypatch.setattr(parquet.DataFile, "open", lambda file, *more: opened.add(file) or open_file(file, *more))
    assert project.run("plan", "--cutoff", day(2))["due"] == 8
    assert opened.isdisjoint(project.warehouse.events.table.snapshot().files)


def test_first_load_keeps_apart_the_days_that_the_next_refresh_reads(project, monkeypatch):
    monkeypatch.setattr(compaction, "MIN_BUCKET_BYTES", 1)
    project.configure(more="[storage]\nbuckets = 1")
    late_click = rows_of("puid:2", [0.5], clicked_at=[START + timedelta(days=99)])
    deliver(project.warehouse, rows_of("puid:1", list(range(0, 2400, 24))), late_click)
    project.run("merge")
    older, recent = sorted(project.warehouse.timelines.pin().files, key=lambda file: file.last_at)
    assert (older.rows, recent.rows) == (96, 5)
    assert older.last_at < to_micros(START + timedelta(days=96))

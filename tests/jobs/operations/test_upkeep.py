import json
import os
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from project import assert_same_vectors, crowd, day, event

from longhist.jobs.warehouse import compaction, pins
from longhist.jobs.warehouse.parquet import rewrite
from longhist.jobs.warehouse.table import Table

AT_ONCE = '[storage]\nvacuum_after = "0s"'
USERS = [f"puid:u{number}" for number in range(20)]


@pytest.fixture
def served(project):
    """Twenty users, in two files of timelines."""
    for number in range(2):
        project.log(f"{number}.csv", crowd(len(USERS), seed=number))
        project.load()
    project.version = project.serve("--cutoff", day(3))
    return project


def stored_users(project):
    files = project.warehouse.vectors.table.snapshot().files
    return [user for file in files for user in file.read(["user"])["user"].to_pylist()]


def before_each_swap(monkeypatch, table, disturb):
    """Run `disturb` whenever upkeep is about to commit a rewrite of `table`."""
    replace = Table.replace

    def disturbed(self, *arguments, **options):
        if self.uri.endswith(table):
            with monkeypatch.context() as patch:
                patch.setattr(Table, "replace", replace)
                disturb()
        return replace(self, *arguments, **options)

    monkeypatch.setattr(Table, "replace", disturbed)


def replace_a_file(table):
    file = table.snapshot().files[0]
    assert table.replace([file], rewrite(file, lambda rows: rows))


def let_time_pass(project, **duration):
    for file in project.folder.glob("warehouse/**/*"):
        os.utime(file, (time.time(), file.stat().st_mtime - timedelta(**duration).total_seconds()))


def test_upkeep_finishes_under_steady_clicks(served, monkeypatch):
    def clicks():
        for _ in range(3):
            served.store.notify_click("puid:u1")
            served.run("refresh", "--clicks")

    served.run("refresh", "--full", "--cutoff", day(6))  # a second row for everyone, which only upkeep prunes
    served.run("forget", "puid:u0")
    monkeypatch.setattr(compaction, "MAX_OVERLAP", 2)
    before_each_swap(monkeypatch, "vectors", clicks)
    served.run("upkeep")
    assert sorted(user for user in stored_users(served) if user != "puid:u1") == sorted(USERS[2:])


def test_upkeep_starts_again_after_a_lost_swap_and_fails_if_it_keeps_losing(served, monkeypatch):
    served.run("forget", "puid:u0")
    losses = iter(range(6))
    before_each_swap(
        monkeypatch, "vectors", lambda: next(losses, None) is None or replace_a_file(served.warehouse.vectors.table)
    )
    assert "Upkeep did not finish" in served.fail("upkeep")
    served.run("upkeep")
    assert sorted(stored_users(served)) == sorted(USERS[1:])


def test_erasure_is_on_record_as_done_only_once_its_old_files_are_deleted(served):
    erased_at = datetime.fromisoformat(served.run("forget", "puid:u0")["erased_at"])
    served.run("upkeep")
    assert served.warehouse.purges.bytes_gone_until() is None
    served.configure(more=AT_ONCE)
    served.run("upkeep")
    assert served.warehouse.purges.bytes_gone_until() > erased_at


def test_staged_vectors_survive_upkeep_however_short_vacuum_after_is(served):
    for cutoff, vacuum_after in enumerate(["59m", "0s"], 6):
        served.configure(more=f'[storage]\nvacuum_after = "{vacuum_after}"')
        served.run("encode", "--full", "--cutoff", day(cutoff))
        served.run("upkeep")
        served.run("publish")
        assert {found.cutoff.isoformat() for found in served.vectors(USERS).values()} == {day(cutoff)}


@pytest.mark.parametrize(("vacuum_after", "minutes"), [("59m", 59), ("14d", 14 * 1440), ("45d", 45 * 1440)])
def test_replaced_files_stay_for_vacuum_after_and_no_longer(served, vacuum_after, minutes):
    served.configure(more=f'[storage]\nvacuum_after = "{vacuum_after}"')
    old = [Path(file.uri) for file in served.warehouse.timelines.pin().files]
    let_time_pass(served, days=100)
    served.run("upkeep")
    let_time_pass(served, minutes=minutes - 10)
    served.run("upkeep")
    assert [file.exists() for file in old] == [True, True]
    let_time_pass(served, minutes=11)
    served.run("upkeep")
    assert [file.exists() for file in old] == [False, False]
    assert len(served.timelines()) == len(USERS)


def test_upkeep_spares_what_a_running_job_reads_and_writes(served, monkeypatch):
    served.configure(more=AT_ONCE)
    reports, commit = [], Table.commit

    def after_upkeep(*arguments, **options):
        monkeypatch.undo()
        reports.append(served.run("upkeep"))
        return commit(*arguments, **options)

    reading = served.warehouse.timelines.pin()
    served.log("new.csv", [event("new", 1)])
    served.run("ingest")
    monkeypatch.setattr(Table, "commit", after_upkeep)
    served.run("merge")
    assert sum(map(len, reading.scan())) == len(USERS)
    assert served.items("puid:new") == ["x"]
    assert reports[0]["pinned_by"] == ["merge"]
    assert served.run("upkeep")["files_deleted"]
    assert not any(Path(file.uri).exists() for file in reading.files)


def test_pin_is_renewed_while_its_job_runs_and_lapses_when_it_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "HEARTBEAT", timedelta(milliseconds=10))
    held, since = pins.Pins(str(tmp_path), timedelta(0)), datetime.now(UTC) - timedelta(days=30)
    with held.hold("encode", since):
        (first,) = held.held()
        while held.held() == [first]:
            time.sleep(0.01)
        assert held.horizon() < since
        monkeypatch.setattr(pins, "PRESUMED_DEAD_AFTER", timedelta(0))
        assert held.horizon() > since


def test_compaction_is_no_data_change_but_an_erasure_is(served):
    def data_changes():
        commits = map(Path.read_text, sorted(served.folder.glob("warehouse/timelines/_delta_log/*.json")))
        *_, last = (commit for commit in commits if "kind=event" in commit)
        actions = (action for line in last.splitlines() for action in json.loads(line).values())
        return {action["dataChange"] for action in actions if "path" in action}

    served.run("upkeep")
    assert data_changes() == {False}
    served.run("forget", "puid:u0")
    served.run("upkeep")
    assert data_changes() == {True}


def test_upkeep_rewrites_only_the_files_that_change(served, monkeypatch):
    monkeypatch.setattr(compaction, "MIN_BUCKET_BYTES", 100)
    monkeypatch.setattr(compaction, "SMALL_FILE_BYTES", 100)
    monkeypatch.setattr(compaction, "TIER_RATIO", 10**30)
    served.run("refresh", "--full", "--cutoff", day(6))
    served.run("forget", "puid:u1")
    served.run("upkeep")  # which cuts both tables into buckets
    served.run("refresh", "--full", "--cutoff", day(7))  # it renews everyone
    served.run("forget", "puid:u0")
    expected, tables = served.vectors(USERS), [served.warehouse.timelines.table, served.warehouse.vectors.table]
    before = [{file for file in table.snapshot().files if file.partition != "ledger"} for table in tables]
    served.run("upkeep")
    gone = [len(files - set(table.snapshot().files)) for files, table in zip(before, tables, strict=True)]
    assert min(map(len, before)) > 10
    assert gone == [1, 2]  # theirs; and in vectors, the renewals
    assert "puid:u0" not in stored_users(served)
    served.redis.flushall()
    served.run("publish")
    assert_same_vectors(served.vectors(USERS), expected)

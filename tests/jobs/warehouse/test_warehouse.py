import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from deltalake import DeltaTable, QueryBuilder
from hypothesis import given, settings
from hypothesis import strategies as st
from project import crowd

from longhist.jobs.warehouse import parquet, slots
from longhist.jobs.warehouse.parquet import Folder, scan
from longhist.jobs.warehouse.table import Table, columns

SCHEMA = pa.schema({"slot": pa.int64(), "n": pa.int64()})


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 5), st.sampled_from([1, 700, 10_000]), st.integers(1, 4))
def test_scan_gives_every_row_in_range_once_and_never_splits_a_slot(tmp_path_factory, seed, files, chunk_rows, parts):
    rng = np.random.default_rng(seed)
    pool = rng.integers(0, slots.SLOTS, rng.choice([2, 300]))
    runs = [np.sort(rng.choice(pool, rng.integers(1, 3000))) for _ in range(files)]
    folder = Folder(str(tmp_path_factory.mktemp("scan")), "kind=x", SCHEMA)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "ROW_GROUP_ROWS", 600)
        written = [file for run in runs for file in folder.write([pa.table({"slot": run, "n": run})])]
    ranges = [part for (part,) in slots.split(2 * parts)[::2]]
    chunks = [np.asarray(rows["slot"]) for (rows,) in scan((written, SCHEMA), ranges=ranges, chunk_rows=chunk_rows)]
    expected = sorted(
        slot for run in runs for slot in run.tolist() if any(start <= slot < end for start, end in ranges)
    )
    assert [slot for chunk in chunks for slot in sorted(chunk.tolist())] == expected
    assert sum(len(set(chunk.tolist())) for chunk in chunks) == len(set(expected))


def test_processes_that_create_and_append_at_once_all_land(tmp_path):
    code = f"""
import pyarrow as pa
from longhist.jobs.warehouse.table import Table, columns
schema = pa.schema({{"slot": pa.int64(), "n": pa.int64()}})
table = Table({str(tmp_path)!r}, "kind", columns(schema, partition_by="kind"))
print(flush=True), input()
for n in range(5):
    table.commit(table.folder("x", schema).write([pa.table({{"slot": [n], "n": [n]}})]))
"""
    racers = [
        subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.flush()
    assert [racer.communicate() and racer.returncode for racer in racers] == [0, 0, 0]
    assert len(Table(str(tmp_path), "kind", columns(SCHEMA, partition_by="kind")).snapshot().files) == 15


def test_tables_are_plain_delta_and_a_newer_format_is_refused_by_name(project):
    project.log("1.csv", crowd(4))
    project.load()
    table = DeltaTable(project.folder / "warehouse/timelines")
    counted = (
        QueryBuilder().register("t", table).execute("select count(distinct \"user\") n from t where kind = 'event'")
    )
    assert pa.table(counted.read_all())["n"].to_pylist() == [4]
    table.alter.set_table_properties({"longhist.formatVersion": "2"}, raise_if_not_exists=False)
    assert "timelines has format 2" in project.fail("inspect", "puid:u1")


def one_row(table, n=0):
    return table.folder("x", SCHEMA).write([pa.table({"slot": [n], "n": [n]})])


def test_of_two_racing_rewrites_only_one_commits(tmp_path, monkeypatch):
    table = Table(str(tmp_path), "kind", columns(SCHEMA, partition_by="kind"))
    table.commit(old := one_row(table))
    look, won = DeltaTable.get_add_actions, []

    def overtaken_after_looking(*arguments, **options):
        files = look(*arguments, **options)
        monkeypatch.undo()
        won.append(table.replace(old, one_row(table)))
        return files

    monkeypatch.setattr(DeltaTable, "get_add_actions", overtaken_after_looking)
    won.append(table.replace(old, one_row(table)))
    assert won == [True, False]
    assert len(table.snapshot().files) == 1


def test_table_that_is_kept_open_sees_later_commits_and_a_restore(tmp_path):
    table, other = (Table(str(tmp_path / "t"), "kind", columns(SCHEMA, partition_by="kind")) for _ in range(2))
    table.commit(one_row(table, 1))
    shutil.copytree(tmp_path / "t", tmp_path / "backup")
    assert [file.first_slot for file in table.snapshot().files] == [1]
    for added in (2, 30):
        other.commit(one_row(table, added))
        assert [file.first_slot for file in table.snapshot().files] == [1, added]
        shutil.rmtree(tmp_path / "t")
        shutil.copytree(tmp_path / "backup", tmp_path / "t")


def test_files_are_synced_before_their_commit_and_the_commit_before_it_returns(tmp_path, monkeypatch):
    table = Table(str(tmp_path), "kind", columns(SCHEMA, partition_by="kind"))
    commit, synced = tmp_path / "_delta_log/00000000000000000001.json", {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.setdefault(os.fstat(file).st_ino, commit.exists()))
    table.commit(files := one_row(table))
    assert [synced[path.stat().st_ino] for path in (Path(files[0].uri), tmp_path / "kind=x", commit)] == [
        False,
        False,
        True,
    ]


def test_scan_of_many_overlapping_files_holds_none_open(tmp_path):
    folder = Folder(str(tmp_path), "kind=x", SCHEMA)
    run = np.linspace(0, slots.SLOTS - 1, 1000, dtype=np.int64)
    files = [file for _ in range(100) for file in folder.write([pa.table({"slot": run, "n": run})])]
    before, rows = psutil.Process().num_fds(), 0
    for (chunk,) in scan((files, SCHEMA), chunk_rows=1000):
        assert psutil.Process().num_fds() < before + 10
        rows += len(chunk)
    assert rows == 100_000

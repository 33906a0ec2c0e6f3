"""Tables as sources: new rows arrive by themselves, and a DELETE or UPDATE shows until a backfill applies it."""

import base64
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from log_reading import listed, read
from project import Project, event
from pyiceberg.catalog.sql import SqlCatalog
from pyroaring import BitMap

DAY_2 = ["--from", "2026-01-02", "--to", "2026-01-02"]
FIRST = [event("1", 1.1, "a"), event("1", 1.2, "wrong"), event("bot", 1.3)]
SECOND = [event("1", 2.1, "b"), event("2", 2.2)]
MENDED = [event("1", 1.1, "a"), event("1", 1.2, "mended")]
Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
BASE85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"


def delete_by_vector(folder, rows):
    """A commit that gives the table's one file an inline deletion vector, which delta-rs cannot write."""
    commits = sorted((folder / "_delta_log").glob("*.json"))
    (add,) = [action["add"] for action in map(json.loads, commits[0].read_text().splitlines()) if "add" in action]
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(rows).serialize()
    text = base64.b85encode(bitmap, pad=True).translate(bytes.maketrans(BASE85, Z85)).decode()
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(bitmap), "cardinality": len(rows)}
    actions = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}]
    commits[0].with_name(f"{len(commits):020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_delta_file_is_read_by_its_logical_names_and_without_its_deleted_rows(tmp_path, mapping):
    folder = tmp_path / "my table"
    rows = pa.table({"puid": range(9), "ad": [{"id": "a", "tags": [{"name": "t"}]}] * 9, "page": ["50% off"] * 9})
    options = {"delta.enableDeletionVectors": "true", "delta.columnMapping.mode": mapping}
    write_deltalake(folder, rows, partition_by=["page"], configuration=options)
    (before,) = listed(folder)
    delete_by_vector(folder, [0, 4, 5])
    found = read(folder, splits=2, columns={"item_features": "ad.tags.name"})
    assert found.rows == [{"puid": n, "ad": {"tags": [{"name": "t"}]}, "page": "50% off"} for n in (1, 2, 3, 6, 7, 8)]
    assert listed(folder)[0].name.startswith(f"{before.name}#")


class Delta:
    source = 'path = "logs/ads"'

    def __init__(self, project):
        self.folder = project.folder / "logs/ads"

    def append(self, rows):
        write_deltalake(self.folder, pa.Table.from_pylist(rows), mode="append")

    def correct(self):
        DeltaTable(self.folder).delete("puid = 'bot'")
        DeltaTable(self.folder).update(new_values={"item_id": "mended"}, predicate="item_id = 'wrong'")


class Iceberg:
    source = 'path = "logs/db/ads"'

    def __init__(self, project):
        catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=f"file://{project.folder}/logs")
        catalog.create_namespace("db")
        self.table = catalog.create_table("db.ads", pa.Table.from_pylist(FIRST).schema)

    def append(self, rows):
        self.table.append(pa.Table.from_pylist(rows))

    def correct(self):
        self.table.delete("puid = 'bot'")
        self.table.overwrite(pa.Table.from_pylist(MENDED[1:]), "item_id = 'wrong'")


class SparkTable:
    source = 'table = "ads"'
    stored = "USING parquet"

    def __init__(self, project, spark):
        self.spark, columns = spark, "timestamp string, puid string, surface string, item_id string, dt string"
        spark.sql("DROP TABLE IF EXISTS ads")
        spark.sql(f"CREATE TABLE ads ({columns}) {self.stored} PARTITIONED BY (dt) LOCATION '{project.folder}/ads'")

    def append(self, rows, verb="INTO"):
        values = ", ".join(str(tuple(row.values())) for row in rows)
        self.spark.sql(f"INSERT {verb} ads PARTITION (dt = '{rows[0]['timestamp'][:10]}') VALUES {values}")

    def correct(self):
        self.append(MENDED, "OVERWRITE")


class View(SparkTable):
    source = 'table = "ads_view"'

    def __init__(self, project, spark):
        super().__init__(project, spark)
        spark.sql("CREATE OR REPLACE VIEW ads_view AS SELECT * FROM ads UNION ALL SELECT 'never', '1', 'feed', 'x', ''")


def two_days_and_a_correction(project, table):
    def source():
        return project.run("status")["sources"]["log"]

    project.configure(f"[sources.log]\n{table.source}")
    project.serve()
    table.append(FIRST)
    assert project.run("refresh")["ingested"]["accepted"] == 3
    before = project.store.get("puid:1").vector
    table.append(SECOND)
    assert project.run("refresh")["ingested"]["accepted"] == 2
    assert (project.store.get("puid:2") is not None, source()["changed_files"]) == (True, [])

    table.correct()
    project.load()
    assert source()["changed_days"] == ["2026-01-02", "2026-01-02"]
    project.run("backfill", *DAY_2)
    assert (project.items("puid:1"), project.store.get("puid:bot")) == (["a", "mended", "b"], None)
    assert (project.store.get("puid:1").vector != before).any()
    assert (source()["changed_files"], project.load()["rows"]) == ([], 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_table_by_path_reaches_redis_through_two_days_and_a_correction(project, kind):
    two_days_and_a_correction(project, kind(project))


def test_iceberg_file_is_read_in_the_tables_current_schema(tmp_path):
    iceberg = Iceberg(Project(tmp_path, ""))
    iceberg.append(FIRST)
    iceberg.correct()
    with iceberg.table.update_schema() as schema:
        schema.rename_column("item_id", "text")
    assert sorted(read(tmp_path / "logs/db/ads").column("text")) == ["a", "mended"]


def test_compaction_changes_nothing_but_a_delete_shows_before_any_ingest(project):
    table = Delta(project)
    project.configure(f"[sources.log]\n{table.source}")
    table.append(FIRST)
    table.append(SECOND)
    project.load()
    before = project.timelines()
    DeltaTable(table.folder).optimize.compact()
    assert project.run("status")["sources"]["log"]["changed_files"] == []
    project.load()
    assert (project.timelines(), len(project.warehouse.events.ledger().landed)) == (before, 1)
    DeltaTable(table.folder).delete()
    assert project.run("status")["sources"]["log"]["changed_days"] == ["2026-01-02", "2026-01-03"]
    project.run("backfill", *DAY_2)
    assert project.timelines() == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SparkTable, View])
def test_table_of_sparks_catalog_reaches_redis_through_two_days_and_a_correction(project, spark, kind):
    table = kind(project, spark)
    two_days_and_a_correction(project, table)

    table.append([event("1", 2.5, "later that day")])
    assert project.run("ingest", "--dry-run")["sources"]["log"]["accepted"] == 5
    project.load()
    assert project.run("status")["sources"]["log"]["changed_files"] == []
    spark.sql("ALTER TABLE ads DROP PARTITION (dt = '2026-01-02')")
    project.load()
    assert len(project.run("status")["sources"]["log"]["changed_files"]) == 1
    project.run("backfill", *DAY_2)
    assert project.items("puid:1") == ["b", "later that day"]


def test_table_that_is_not_in_the_catalog_is_named(project):
    project.configure('[sources.log]\ntable = "no.such"')
    assert "sources.log.table: no.such cannot be read" in project.fail("ingest", exit_code=2)


HIVE = """
import sys
from pathlib import Path

from project import Project
from test_tables import SparkTable, two_days_and_a_correction

from longhist.jobs.config import load_config
from longhist.jobs.ingest.spark import Spark

project, SparkTable.stored = Project(Path.cwd(), sys.argv[1]), "STORED AS PARQUET"
project.configure('[sources.log]\\ntable = "ads"')
with Spark(load_config(project.file)) as spark:
    two_days_and_a_correction(project, SparkTable(project, spark.session))
"""


@pytest.mark.slow
def test_hive_table_reaches_redis_through_two_days_and_a_correction(tmp_path, redis_url):
    """In a process of its own, since a JVM has one kind of catalog. The metastore is Derby, in the working folder."""
    here = Path(__file__).parent
    path = os.pathsep.join([str(here), str(here.parents[1]), os.environ.get("PYTHONPATH", "")])
    subprocess.run(
        [sys.executable, "-c", HIVE, redis_url], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True
    )
    assert (tmp_path / "metastore_db").exists()

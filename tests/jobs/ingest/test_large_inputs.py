"""What keeps a task, and the driver, small whatever the logs hold. Each test lowers the thresholds."""

import json
import random

import pyarrow as pa
import pytest
from log_reading import listed
from project import crowd, day, event

from longhist.jobs.config import Config
from longhist.jobs.ingest import staging
from longhist.jobs.ingest.deliveries import _survey_in_splits
from longhist.jobs.ingest.logs import batches, log_file, reader, survey
from longhist.jobs.ingest.logs.log_file import REASON, ROWS, VALUE
from longhist.jobs.ingest.mapping import job, padding
from longhist.jobs.ingest.mapping.landing import IS_EXTRA, ORDER, SIGN, Landing
from longhist.jobs.ingest.mapping.tally import results
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.warehouse.erasures import StoredErasures
from longhist.jobs.warehouse.events import COPY_SCHEMA, REJECT_SCHEMA
from longhist.jobs.warehouse.parquet import Folder, read_all


def test_spark_hands_over_wide_rows_in_batches_of_bounded_bytes(project, monkeypatch, tmp_path):
    sizes = tmp_path / "sizes"

    class Measured(Landing):
        def write(self, batches):
            held = list(batches)
            with sizes.open("a") as file:
                file.writelines(f"{batch['text'].nbytes}\n" for batch in held)
            return super().write(held)

    monkeypatch.setattr(staging, "Landing", Measured)
    monkeypatch.setattr(padding, "ROW_BYTES", 64)  # so 256 KB a batch
    texts = ["short"] * 100 + [f"{number:060000}" for number in range(40)]
    project.log("a.csv", [event("1", number / 100, text=text) for number, text in enumerate(texts)])
    assert project.load()["rows"] == len(texts)
    assert [row["text"] for row in project.timelines()["puid:1"]] == texts
    assert max(map(int, sizes.read_text().split())) < 350_000


def test_copies_of_one_event_are_never_all_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 1 << 20)
    notes = {REASON: pa.string(), VALUE: pa.string(), ROWS: pa.int64(), IS_EXTRA: pa.bool_(), SIGN: pa.int32()}
    schema = pa.schema([*COPY_SCHEMA, *notes.items(), (ORDER, pa.int64())])
    same = {"slot": 1, "user": "puid:bot", "key": 7, "content": 7, "text": "x" * 5000, IS_EXTRA: False, ORDER: 7}
    start, used = pa.total_allocated_bytes(), []

    def copies():
        for number in range(100):
            used.append(pa.total_allocated_bytes() - start)
            times = {"timestamp": 1000 + abs(number - 60), "clicked_at": 2000 if number == 30 else None}
            yield pa.RecordBatch.from_pylist([same | times | {"delivery": row % 2} for row in range(100)], schema)

    folders = Folder(str(tmp_path), "kind=event", COPY_SCHEMA), Folder(str(tmp_path), "kind=reject", REJECT_SCHEMA)
    landing = Landing(*folders, StoredErasures([]), {})
    files, tallies = results(pa.Table.from_batches(landing.write(copies())))
    stored = read_all(files, COPY_SCHEMA)
    assert [stored[name].cast("int64").to_pylist() for name in ("timestamp", "clicked_at")] == [[1000] * 2, [2000] * 2]
    assert [sum(getattr(tally, name) for tally in tallies.values()) for name in ("valid", "accepted")] == [10_000, 1]
    assert max(used) < 5 << 20  # of 50 MB


def test_driver_collects_a_row_for_each_hour_and_partition_and_not_for_each_pair(project, monkeypatch):
    collected = []
    monkeypatch.setattr(job, "results", lambda facts: collected.append(len(facts)) or results(facts))
    monkeypatch.setattr(job, "PARTITION_BYTES", 12_000)
    project.log("a.csv", crowd(100, events_each=20, days=1))
    assert project.run("ingest")["accepted"] == 2000
    partitions = len(project.warehouse.events.table.snapshot().of("event"))
    assert partitions >= 8
    assert collected == [24 + partitions + len(["read", "valid", "accepted"])]


def random_json(rng, depth=0):
    kind = rng.choice([None, "text", True, 1, *([list, dict, dict] if depth < 3 else [])])
    if kind is list:
        return [random_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_json(rng, depth + 1) for key in rng.sample("abcdefgh", 2)} if kind is dict else kind


@pytest.mark.parametrize("seed", range(20))
def test_any_json_has_the_same_fields_when_tasks_share_the_search_for_them(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(log_file, "TASK_BYTES", rng.randrange(20, 400))
    monkeypatch.setattr(survey, "MAX_KEYS", 6)
    rows = [{name: random_json(rng) for name in rng.sample(["ad", "tags", "other", "more"], 2)} for _ in range(20)]
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, [*rows, {"timestamp": day(1)}])))
    (file,) = listed(tmp_path, columns={"item_id": "ad.a", "item_features": "tags", "text": "other"})
    (shared,) = _survey_in_splits(Spark(Config(surfaces={"feed": "ads"})), [file]).values()
    whole = reader.examine(file).layout
    assert "timestamp" in whole.types
    assert reader.examine(file, surveyed=shared).layout == whole


def test_field_that_only_the_last_split_of_a_json_file_has_is_read(project, monkeypatch):
    monkeypatch.setattr(log_file, "TASK_BYTES", 1000)
    monkeypatch.setattr("longhist.jobs.ingest.spark.SMALL_JOB_BYTES", 0)
    rows = [*crowd(10), event("last", 1, text="only here")]
    project.put("a.json", "\n".join(map(json.dumps, rows)))
    assert project.run("ingest")["accepted"] == len(rows)
    monkeypatch.undo()
    project.run("merge")
    assert project.timelines()["puid:last"][0]["text"] == "only here"

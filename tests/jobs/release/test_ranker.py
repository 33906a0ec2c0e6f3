"""What the ranker's team gets: an export, predictions that match it, and a page whose example runs."""

import re
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from project import Project, crowd, day, event

from longhist.model import Scorer
from longhist.model.manifest import ModelError

SOURCES = '[sources.log]\npath = "logs"\ncatalog = { path = "items.csv", columns = { item_features = "array(brand)" } }'
USERS = [f"u{number}" for number in range(12)]
NEWCOMER = "new"


@pytest.fixture(scope="module")
def served(tmp_path_factory, redis_server, spark):
    """Redis holds the vectors at day 6. Everyone sees an ad on days 8 and 11, and has a click that crosses day 6."""
    project = Project(tmp_path_factory.mktemp("ranker"), redis_server)
    project.configure(SOURCES, top='name = "ranker"')
    items = "".join(f"i{number},colour{number % 7} thing{number},brand{number % 3}\n" for number in range(50))
    (project.folder / "items.csv").write_text(f"item_id,text,brand\n{items}")
    rows = crowd(len(USERS), events_each=lambda rng: rng.integers(1, 260), days=7.9) + crowd(50, 2)
    for number, user in enumerate(USERS):
        rows += [
            event(user, 5.9, "i1", event_id="slow"),
            {"timestamp": day(6.1), "puid": user, "impression_id": "slow"},
        ]
        rows += [event(user, 7, None, surface="query", text=f"Secret colour{number}")]
    for number, user in enumerate([*USERS, NEWCOMER]):
        rows += [event(user, days, f"i{number}", event_id=f"day{days}", clicked=number % 2) for days in (8, 11)]
    project.log("log.csv", [*rows, event("42", 1), event(None, 9, uniq_id="phone")])
    project.load()
    project.version = project.serve("--cutoff", day(6))
    project.export = project.folder / "models" / project.version
    assert project.run("export", project.version, project.export)["catalog_items"] == 50
    return project


def predictions(project, *options):
    out = project.folder / "predictions.parquet"
    report = project.run("predict", "--model", project.version, "--out", out, *options)
    found = pd.read_parquet(out)
    assert len(found) == report["impressions"]
    return found


@pytest.mark.parametrize(("days", "age"), [(8, []), (11, ["--vector-age", "5d"])])
def test_prediction_is_what_the_scorer_gives_with_the_vector_from_redis(served, days, age):
    scorer, timelines = Scorer.load(served.export), served.timelines()
    expected = predictions(served, "--from", day(days), "--to", day(days + 0.5), *age).set_index("user").prediction
    assert len(expected) == len(USERS) + 1
    for user, prediction in expected.items():
        # The ranker knows ids, but not what the catalog says of them.
        known = [
            {
                name: value
                for name, value in row.items()
                if "item_id" not in row or name not in ("text", "item_features")
            }
            for row in timelines[user]
        ]
        impression = next(row for row in known if row.get("event_id") == f"day{days}")
        recent = [row for row in known if row["timestamp"] < impression["timestamp"]][-scorer.max_recent_events :]
        found, context = served.store.get(user), {"timestamp": day(days)}
        assert (found is None) == (user == f"puid:{NEWCOMER}")
        assert scorer.score(found, recent, context, [impression])[0] == pytest.approx(prediction, abs=1e-5)
        if found:
            assert scorer.score(None, recent, context, [impression])[0] != pytest.approx(prediction, abs=1e-5)


def test_predictions_have_a_row_for_each_impression_in_the_range_with_its_columns(served):
    found = predictions(served, "--from", day(8), "--to", day(11)).set_index("user")
    assert set(found.index) == {"uniq:phone", *(f"puid:{user}" for user in [*USERS, NEWCOMER])}
    row = found.loc["puid:u1"]
    assert (row.puid, row.timestamp, row.text, row.clicked) == (
        "u1",
        datetime.fromisoformat(day(8)),
        "colour1 thing1",
        True,
    )
    assert found.loc["uniq:phone", "uniq_id"] == "phone"
    assert set(predictions(served, "--from", day(6.5)).surface) == {"feed"}
    assert list(predictions(served, "--from", day(99))) == ["user", *found]


def test_shards_of_predictions_together_are_the_whole(served):
    whole = predictions(served, "--from", day(8))
    shards = [predictions(served, "--from", day(8), "--shard", f"{index}/3") for index in range(3)]
    assert all(0 < len(shard) < len(whole) for shard in shards)
    pd.testing.assert_frame_equal(pd.concat(shards, ignore_index=True), whole, atol=0.002)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--to", day(1)], "--to must be later"),
        (["--vector-age", "1d"], "never younger than the lag"),
        (["--vector-age", "week"], "not a duration"),
        (["--model", "nope"], "no model version"),
    ],
)
def test_wrong_request_for_predictions_writes_nothing(served, tmp_path, options, message):
    arguments = ["--model", served.version, "--from", day(1), "--out", tmp_path / "out.parquet", *options]
    assert message in served.fail("predict", *arguments, exit_code=2)
    assert not list(tmp_path.iterdir())


def test_export_holds_only_what_scoring_needs_and_nothing_from_the_logs(served):
    files = {file.name: file.read_bytes() for file in served.export.iterdir()}
    parts = {"manifest", "embeddings", "population", "runtime", "towers", "head", "catalog"}
    assert {name.partition(".")[0] for name in files} == parts
    assert not any(b"Secret" in content or b"puid:" in content for content in files.values())


def test_export_replaces_an_export_and_nothing_else(served, tmp_path):
    served.configure(top='name = "ranker"')
    try:
        copy = shutil.copytree(served.export, tmp_path / "copy")
        assert served.run("export", served.version, copy)["catalog_items"] == 0
        assert Scorer.load(copy).score(None, [], {}, [{"item_id": "i1"}]).shape == (1,)
        for taken in (served.folder / "logs", served.warehouse.models.folder(served.version)):
            before = set(taken.iterdir())
            assert "not an export" in served.fail("export", served.version, taken, exit_code=2)
            assert set(taken.iterdir()) == before
        assert "on this machine" in served.fail("export", served.version, "s3://bucket/model", exit_code=2)
    finally:
        served.configure(SOURCES, top='name = "ranker"')


@pytest.mark.parametrize("name", ["catalog.arrow", "runtime.safetensors"])
def test_export_that_lost_or_damaged_a_file_does_not_load(served, tmp_path, name):
    file = shutil.copytree(served.export, tmp_path / "copy") / name
    content = np.fromfile(file, np.uint8)
    content[len(content) // 2] ^= 1
    content.tofile(file)
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        Scorer.load(file.parent)
    file.unlink()
    with pytest.raises(ModelError, match=f"{name} is missing"):
        Scorer.load(file.parent)


def test_example_in_the_docs_runs_without_the_jobs(served):
    page = (Path(__file__).parents[3] / "docs/ranker.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace('_URL"])', '_URL"], name="ranker")')
    checks = """
assert found is not None and chances.shape == (2,) and abs(batch[0][::-1] - chances).max() < 1e-6
import sys; assert not {"longhist.jobs", "pyspark", "deltalake", "pydantic"} & set(sys.modules)
"""
    environment = {"LONGHIST_REDIS_URL": served.redis_url, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", example + checks], cwd=served.folder, env=environment, check=True)
    assert served.redis.zcard("ranker:{clicks}:pending") == 1

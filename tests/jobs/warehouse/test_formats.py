"""What a release has stored, every later release must open. A fixture never changes; a new format adds one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from project import Project, day, event

from longhist.model import Scorer

FIXTURES = sorted(folder.parent for folder in Path(__file__).parents[2].glob("fixtures/format-*/warehouse"))


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def released(request, tmp_path, redis_url, spark):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    project = Project(tmp_path, redis_url)
    project.redis.mset(
        {key: bytes.fromhex(value) for key, value in json.loads((tmp_path / "redis.json").read_text()).items()}
    )
    return project, json.loads((tmp_path / "expected.json").read_text())


def test_there_is_a_fixture():
    assert FIXTURES


def test_stored_record_reads_as_it_was_written(released):
    project, expected = released
    found = project.store.get("puid:1", model_version=expected["model_version"])
    assert (found.vector.tolist(), found.cutoff.isoformat()) == (expected["vector"], day(9))


def test_stored_warehouse_opens_whole_and_carries_on(released):
    project, expected = released
    assert json.loads(json.dumps(project.timelines(), default=str)) == expected["timelines"]
    assert project.rejects()["value"].to_pylist() == ["never"]
    assert project.load()["rows"] == 0
    project.log("new.csv", [event("1", 1, "a", text="Red shoes", clicked=1), event("new", 1), event("forgotten", 1)])
    report = project.run("refresh", "--full")
    assert (report["encoded"], report["unchanged"]) == (1, 2)  # keys, fingerprints and erasures mean what they did
    assert project.run("audit")["matched"] == 3  # and so do the weights


def test_stored_model_scores_as_it_did(released):
    project, expected = released
    scorer = Scorer.load(project.run("export", expected["model_version"], project.folder / "export")["folder"])
    np.testing.assert_allclose(
        scorer.score(project.store.get("puid:1"), *expected["request"]), expected["scores"], atol=1e-5
    )

"""The commands on a log where only old events tell what a user wants: with clicks, and with purchases alone."""

from pathlib import Path

import numpy as np
import pytest
from project import Project, day, event

from longhist.jobs.drift.profile import Profile

USERS, KINDS, ITEMS_OF_A_KIND = 240, 12, 10
QUICK = "[evaluate]\nextra_vector_ages = []\nhistory_tokens = [10]\ncatboost = { border_count = 32 }"


def purchases(rng, days, each):
    return [
        event(f"u{user}", rng.uniform(*days), f"{user % KINDS}-{rng.integers(ITEMS_OF_A_KIND)}", surface="query")
        for user in range(USERS)
        for _ in range(each)
    ]


def test_retrieval_only_version_is_measured_by_recall_and_promoted(project):
    project.log("1.csv", purchases(np.random.default_rng(0), (0, 30), 30))
    project.load()
    project.configure(model="batch_tokens = 512")
    project.file.write_text(project.file.read_text().replace('feed = "ads"', ""))
    version = project.run("train", "--until", day(24))["model_version"]
    report = project.run("evaluate", "--model", version)
    recall = report["recall"]["10"]
    assert recall["model"]["low"] > 50 > 20 > recall["popularity"]["high"]
    assert recall["svd"]["low"] > recall["popularity"]["high"]
    assert "Recall at 10" in Path(report["report"]).read_text()
    assert "for popularity" in project.run("promote", version)["findings"]
    assert project.store.get("puid:u0").model_version == version
    assert "predicts no clicks" in project.fail(
        "predict", "--model", version, "--from", day(24), "--out", "x", exit_code=2
    )

    again = project.run("train", "--continue-from", version, "--until", day(26))["model_version"]
    assert "its recall at 10 changes by" in project.run("promote", again, "--dry-run")["findings"]


@pytest.fixture(scope="module")
def clicks(tmp_path_factory, redis_server, spark):
    """Ten purchases show a user's kind, and twelve searches then push them out of the runtime encoder's window."""
    project, rng = Project(tmp_path_factory.mktemp("long"), redis_server), np.random.default_rng(0)
    rows = purchases(rng, (0, 5), 10)
    for user in range(USERS):
        rows += [event(f"u{user}", rng.uniform(5, 6), None, surface="query", text="weather") for _ in range(12)]
        began = rng.uniform(10, 30)
        for kind in [user % KINDS] * 4 + list(rng.integers(KINDS, size=4)):
            clicked = int(rng.random() < (0.9 if kind == user % KINDS else 0.05))
            rows.append(event(f"u{user}", began, f"{kind}-{rng.integers(ITEMS_OF_A_KIND)}", clicked=clicked))
    project.log("1.csv", rows)
    project.configure(top='name = "long"', model="batch_tokens = 512\nrecent_tokens = 10", more=QUICK)
    project.load()
    project.version = project.run("train", "--until", day(20))["model_version"]
    return project


def test_report_shows_what_the_vector_adds_and_how_much_history_that_takes(clicks):
    report = clicks.run("evaluate", "--model", clicks.version)
    short, whole = report["by_history_read"]
    assert (short["max_tokens"], short["tokens_per_user"], whole["max_tokens"]) == (10, 10, 8192)
    assert short["vector_adds"]["low"] <= 0 < whole["vector_adds"]["low"]
    assert report["vector_adds"] == whole["vector_adds"]
    assert len(Profile.read(clicks.warehouse, clicks.version).items) == KINDS * ITEMS_OF_A_KIND


def test_version_that_has_learned_its_held_out_days_takes_the_verdict_of_the_one_it_continues(clicks):
    final = clicks.run("train", "--continue-from", clicks.version, "--all-days")["model_version"]
    clicks.run("promote", clicks.run("train", "--until", day(16))["model_version"], "--force")
    settings = clicks.file.read_text()
    clicks.file.write_text(settings.replace("[evaluate]", "[evaluate]\nmax_impressions = 10"))
    assert f"which it continues. {clicks.version} could not be measured" in clicks.fail("promote", final)
    clicks.file.write_text(settings)
    verdict = clicks.run("promote", clicks.version, "--dry-run")["findings"]
    assert verdict.startswith("Against the live version")
    assert clicks.run("promote", final)["findings"].endswith(f"which it continues. {verdict}")

    # Nothing has measured a version that goes straight on from the live one.
    clicks.run("promote", clicks.version, "--force")
    assert "could not be measured" in clicks.fail("promote", final)

"""The command, and the check before a promotion, on trained models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from project import START, Project, day

SURFACES = ("flips", "unmarked")
OWN_FEATURES = '[evaluate]\nfeatures = "features.parquet"\nextra_vector_ages = ["5d"]'


def configure(project, target, model="finetune_epochs = 12", more=""):
    project.file.write_text(
        f'name = "evaluate"\n[redis]\nurl = "{project.redis_url}"\n[surfaces]\nflips = "ads"\nunmarked = "ads"\n'
        f'[sources.log]\npath = "logs"\n{more}\n[model]\nsize = "tiny"\ntarget_surface = "{target}"\n'
        f"batch_tokens = 512\nrecent_tokens = 10\nposition_debiasing = false\n{model}"
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory, redis_server, spark):
    """A coin decides each request, whose four impressions are stamped one by one and all take that label.

    Only `flips` has request ids. On `unmarked`, an impression rightly sees the labels of those before it. The
    model is not told positions: it would rightly learn that an ad on top, where it scores them all, follows no other.
    """
    project, rng, count = Project(tmp_path_factory.mktemp("evaluate"), redis_server), np.random.default_rng(0), 4000
    requests = pd.DataFrame(
        {
            "puid": "someone" + pd.Series(rng.integers(200, size=count)).astype(str),
            "began": rng.uniform(0, 10 * 86_400, count),
            "surface": rng.choice(SURFACES, count),
            "clicked": rng.integers(2, size=count),
        }
    )
    log = requests.reset_index(names="request").merge(pd.DataFrame({"position": [1, 2, 3, 4]}), how="cross")
    log = log.reset_index(names="event_id").assign(
        timestamp=START + pd.to_timedelta(log.began.round() + log.position, "s"),
        request_id=log.request.astype(str).where(log.surface == "flips"),
        item_id=rng.integers(20, size=len(log)),
    )
    log.to_csv(project.folder / "logs/log.csv", index=False)
    log[["event_id", "position"]].assign(user="puid:" + log.puid).to_parquet(project.folder / "features.parquet")

    configure(project, "flips")
    project.load()
    project.flips = project.run("train", "--until", day(6))["model_version"]
    configure(project, "unmarked")
    project.unmarked = project.run("train", "--pretrained-by", project.flips)["model_version"]
    return project


@pytest.mark.parametrize("baseline", ["[evaluate]\nextra_vector_ages = []", OWN_FEATURES], ids=["counters", "table"])
def test_lift_is_zero_on_coin_flips_shared_within_a_request(trained, baseline):
    configure(trained, "flips", more=baseline)
    report = trained.run("evaluate", "--model", trained.flips)
    assert report["lift"]["low"] <= 0 <= report["lift"]["high"] < 3
    assert report["with_model"]["auc"] == pytest.approx(0.5, abs=0.07)
    assert report["vector_adds"]["low"] <= 0 <= report["vector_adds"]["high"]


def test_same_labels_without_request_ids_give_a_large_lift_that_only_recent_events_explain(trained, tmp_path):
    configure(trained, "unmarked", more=OWN_FEATURES)
    versions = trained.warehouse.models.versions()
    report = trained.run("evaluate", "--model", trained.unmarked, "--ablations", "--out", tmp_path)
    lifts = report["ablations"]
    assert min(lifts[name]["low"] for name in ("ceiling", "split", "runtime_only")) > 30 > 3 > lifts["no_aware"]["high"]
    assert list(report["by_vector_age"]) == ["2 days", "7 days"]
    assert report["fitted_on"][0] >= report["trained_until"] == day(6)
    assert trained.warehouse.models.versions() == versions

    page = Path(report["report"]).read_text()
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert f"{report['lift']['percent']:+.2f}%" in page
    assert "someone" not in page + json.dumps(report)


def test_days_that_a_model_was_trained_on_are_refused(trained, tmp_path):
    configure(trained, "flips")
    asked = ["--model", trained.flips, "--from", day(5)]
    assert "--from cannot be earlier" in trained.fail("evaluate", *asked, exit_code=2)
    assert "better than they are" in trained.fail("predict", *asked, "--out", tmp_path / "out.parquet", exit_code=2)
    assert "Too few held-out" in trained.fail("evaluate", "--model", trained.flips, "--to", day(6.1))
    assert "is untrained" in trained.fail("evaluate", "--model", trained.new_model(), exit_code=2)


def test_good_model_is_measured_only_once_and_a_worse_one_is_not_promoted(trained):
    barely = "learning_rate = 1e-9\npretrain_epochs = 0\nfinetune_epochs = 1"
    configure(trained, "unmarked", barely, OWN_FEATURES)
    weak = trained.run("train", "--until", day(7))["model_version"]
    report = trained.invoke("evaluate", "--model", trained.unmarked).stdout
    assert "It passes the quality gate. Its lift is" in report
    configure(trained, "unmarked", more='[evaluate]\nfeatures = "missing.parquet"')  # a second measurement would fail
    assert trained.run("promote", trained.unmarked)["findings"] in report

    configure(trained, "unmarked", more=OWN_FEATURES)
    assert "evaluates worse" in trained.fail("promote", weak)
    assert "no impressions to compare them on" in trained.fail("promote", trained.flips)
    assert trained.store.live_version() == trained.unmarked
    older = trained.run("evaluate", "--model", weak)
    assert (older["gate"]["passes"], list(older["older_versions"])) == (False, ["1 day older"])
    assert older["older_versions"]["1 day older"]["low"] > 30

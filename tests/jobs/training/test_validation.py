"""Training on a log that is large enough to validate on: going on from a version, and retrieval alone."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from project import Project, day, event

from longhist.model import Retriever, Scorer
from longhist.model.manifest import ModelError
from longhist.model.training import loop

QUICK = "batch_tokens = 1024\n"


def shoppers(first_day, last_day, each, seed):
    """Each user clicks mostly on a quarter of the items."""
    rng = np.random.default_rng(seed)
    return [
        event(
            f"u{user}",
            rng.uniform(first_day, last_day),
            f"i{item}",
            text=f"kind{item % 4}",
            clicked=int(rng.random() < (0.8 if item % 4 == user % 4 else 0.03)),
        )
        for user in range(200)
        for item in rng.integers(40, size=each)
    ]


@pytest.fixture(scope="module")
def logged(tmp_path_factory, redis_server, spark):
    project = Project(tmp_path_factory.mktemp("validation"), redis_server)
    project.log("1.csv", shoppers(0, 60, 50, seed=0))
    project.load()
    project.configure(top='name = "validation"', model=QUICK)
    project.first = project.run("train", "--continue-from", "live", "--until", day(30))
    return project


def manifest_of(project, report):
    return project.warehouse.models.manifest(report["model_version"])


def test_training_that_went_well_says_so_and_its_chances_are_calibrated(logged):
    validation = manifest_of(logged, logged.first).validation
    assert validation.loss < 0.9 * validation.constant_loss
    assert 200 < validation.impressions < 0.2 * logged.first["impressions"]
    assert logged.first["summary"].startswith("Training went well")
    assert f"{validation.loss:.4f}" in logged.invoke("models").stdout

    out = logged.folder / "predictions.parquet"
    logged.run("predict", "--model", logged.first["model_version"], "--from", day(30), "--to", day(35), "--out", out)
    predicted = pq.read_table(out)
    assert np.mean(predicted["prediction"].to_numpy()) == pytest.approx(np.mean(predicted["clicked"].to_numpy()), 0.15)


def test_training_stops_when_the_validation_loss_rises_and_keeps_its_best_epoch(logged, monkeypatch):
    real, weights = loop.validate, []

    def worse_after_the_first(objective, batches):
        weights.append(objective.model.towers.stand_in.detach().clone())
        return replace(real(objective, batches), loss=len(weights), constant_loss=1)

    monkeypatch.setattr(loop, "validate", worse_after_the_first)
    logged.configure(top='name = "validation"', model=QUICK + "finetune_epochs = 9")
    report = logged.run("train", "--pretrained-by", logged.first["model_version"])
    assert (report["validation"]["epoch"], report["validation"]["epochs"]) == (1, 3)
    assert report["summary"].startswith("Training went badly")
    kept = Scorer.load(logged.warehouse.models.folder(report["model_version"]))._model.towers.stand_in
    assert [kept.equal(each) for each in weights] == [True, False, False]


def test_live_version_goes_on_with_the_new_days_alone_and_then_with_the_held_out_ones(logged):
    logged.configure(top='name = "validation"', model=QUICK)
    logged.run("promote", logged.first["model_version"], "--force")
    result = logged.invoke("train", "--continue-from", "live")
    assert "pre-training" not in result.stderr
    assert "Epoch 0: validation loss" in result.stderr
    second = logged.warehouse.models.all()[-1]
    assert second.continued_from == logged.first["model_version"]
    assert day(47) < second.trained_until.isoformat() < day(49)
    assert second.validation.loss < 0.9 * second.validation.constant_loss

    last = logged.run("train", "--continue-from", second.model_version, "--all-days")
    assert last["impressions"] == 2000
    assert last["trained_until"] > day(59.9)
    assert manifest_of(logged, last).training["all_days"]
    assert "no impressions on feed from" in logged.fail("train", "--continue-from", last["model_version"])

    logged.configure(top='name = "validation"', model=QUICK + "interests = 1\nfinetune_epochs = 1")
    assert manifest_of(logged, logged.run("train", "--continue-from", "live", "--until", day(3))).continued_from is None


def test_log_of_only_clicks_trains_by_retrieval_and_its_vectors_are_served(project):
    project.log("1.csv", [row for row in shoppers(0, 60, 80, seed=1) if row["clicked"]])
    project.load()
    project.configure(model=QUICK + "factors = 0")
    assert "needs factors" in project.fail("train", exit_code=2)
    project.configure(model=QUICK)
    report = project.run("train")
    assert "went well by retrieval alone" in report["summary"]
    project.run("promote", report["model_version"], "--force")

    folder = project.run("export", report["model_version"], project.folder / "export")["folder"]
    retriever = Retriever.load(folder)
    users = retriever.users(np.array([project.store.get(f"puid:u{user}").vector for user in range(200)]))
    best = (users @ retriever.items([{"item_id": f"i{n}", "text": f"kind{n % 4}"} for n in range(40)]).T).argmax(1)
    assert np.mean(best % 4 == np.arange(200) % 4) > 0.95
    with pytest.raises(ModelError, match="no unclicked impressions"):
        Scorer.load(folder)

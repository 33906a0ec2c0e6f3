import json
import os
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from processes import LOOPBACK
from project import Project, crowd, day, event

from longhist.jobs.local.servers import free_port
from longhist.model.training.checkpoint import Checkpoint

QUICK = "finetune_epochs = 2\nbatch_tokens = 128\n"


@pytest.fixture(scope="module")
def logged(tmp_path_factory, redis_server, spark):
    project = Project(tmp_path_factory.mktemp("train"), redis_server)
    project.file.write_text(project.file.read_text().replace("[surfaces]", '[surfaces]\nshop = "ads"'))
    rows = crowd(30, 12, days=10) + [row | {"puid": "heavy"} for row in crowd(1, 200, days=10, seed=1)]
    project.log("1.csv", rows + [row | {"surface": name} for name in ("shop", "query") for row in crowd(20, 2, seed=2)])
    project.load()
    return project


def configure(project, model=""):
    project.configure(model=QUICK + model)
    project.file.write_text(project.file.read_text().replace('query = "organic"', 'query = "organic"\nshop = "ads"'))


def checksums(project, report):
    return project.warehouse.models.manifest(report["model_version"]).checksums


@pytest.fixture(scope="module")
def first(logged):
    configure(logged)
    return logged.run("train")


def test_training_holds_out_the_newest_fifth_and_writes_its_curves(logged, first):
    assert first["impressions"] == 560 * 0.8
    assert (
        datetime.fromisoformat(day(7.5))
        < datetime.fromisoformat(first["trained_until"])
        < datetime.fromisoformat(day(8.5))
    )
    (curves,) = Path(first["tensorboard"], first["model_version"]).iterdir()
    for name in ("pre-training/click/shop", "pre-training/retrieval/query", "fine-tuning/click"):
        assert name.encode() in curves.read_bytes()
    assert not list(Path(first["tensorboard"]).parent.glob("checkpoint*"))


def test_training_that_is_stopped_in_either_stage_resumes_to_the_same_weights(logged, first, monkeypatch):
    configure(logged)
    save, steps = Checkpoint.save_if_due, []

    def save_then_die(checkpoint, parts, optimizer, progress, first):
        save(checkpoint, parts, optimizer, progress, first)
        steps.append((progress.stage, progress.epoch, progress.step))
        if steps[-1] in [("pre-training", 0, 3), ("fine-tuning", 0, 2), ("fine-tuning", 1, 1)]:
            raise OSError("killed")

    monkeypatch.setattr("longhist.jobs.training.checkpoints.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Checkpoint, "save_if_due", save_then_die)
    for _ in range(3):
        logged.fail("train")
    assert checksums(logged, logged.run("train")) == checksums(logged, first)
    assert len(steps) == len(set(steps))


def test_training_that_outlasts_vacuum_after_resumes_on_its_own_timelines(logged, first, tmp_path, monkeypatch):
    shutil.copytree(logged.folder, tmp_path, dirs_exist_ok=True)
    project, save = Project(tmp_path, logged.redis_url), Checkpoint.save_if_due
    configure(project)
    project.file.write_text(project.file.read_text() + '\n[storage]\nvacuum_after = "0s"\n')

    def save_then_die(*arguments):
        save(*arguments)
        raise OSError("killed")

    with monkeypatch.context() as patch:
        patch.setattr("longhist.jobs.training.checkpoints.CHECKPOINT_SECONDS", 0)
        patch.setattr(Checkpoint, "save_if_due", save_then_die)
        project.fail("train")
    project.log("more.csv", crowd(50))
    project.load()
    assert project.run("upkeep")["files_rewritten"]
    assert checksums(project, project.run("train")) == checksums(logged, first)
    assert project.run("upkeep")["files_deleted"]


def test_recomputing_activations_changes_no_weight(logged, first, monkeypatch):
    configure(logged)
    monkeypatch.setattr("longhist.model.fast.apply.KEPT_VALUES", 0)
    assert checksums(logged, logged.run("train")) == checksums(logged, first)


def test_second_surface_is_fine_tuned_from_a_saved_pre_training(logged, first):
    configure(logged, 'target_surface = "shop"')
    result = logged.invoke("train", "--pretrained-by", first["model_version"], "--json")
    second = json.loads(result.stdout)
    assert "pre-training:" not in result.stderr
    assert (second["impressions"], second["trained_until"]) == (40, first["trained_until"])
    assert checksums(logged, second)["pretrained.safetensors"] == checksums(logged, first)["pretrained.safetensors"]
    assert "cannot be earlier" in logged.fail(
        "train", "--pretrained-by", first["model_version"], "--until", day(1), exit_code=2
    )


@pytest.mark.parametrize(
    "setting",
    [
        *(f'architecture = "{name}"' for name in ("ceiling", "runtime_only", "no_aware")),
        *(
            "recent_tokens = 200",
            "as_published = true",
            "offline_layers = 0\nruntime_layers = 0",
            "organic_events = false",
            "finetune_all_surfaces = true",
        ),
    ],
)
def test_each_of_the_papers_variants_is_a_setting(logged, first, setting):
    configure(logged, setting)
    report = logged.run("train")
    assert checksums(logged, report) != checksums(logged, first)
    out = logged.folder / "predictions.parquet"
    assert (
        logged.run("predict", "--model", report["model_version"], "--from", report["trained_until"], "--out", out)[
            "impressions"
        ]
        == 112
    )


def test_loss_that_is_not_finite_saves_no_version(logged):
    configure(logged, "learning_rate = 1e30")
    versions = logged.warehouse.models.versions()
    assert "no longer finite" in logged.fail("train")
    assert logged.warehouse.models.versions() == versions


def test_two_processes_train_one_version_on_uneven_shares(logged, first):
    configure(logged)
    versions = logged.warehouse.models.versions()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=static", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, "-m", "longhist.jobs.cli", "train", "--json", "--config", logged.file]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK})
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert logged.warehouse.models.versions() == [*versions, report["model_version"]]
    assert report["impressions"] == first["impressions"]
    assert "fine-tuning: 100%" in done.stderr  # every token of both shares was learned from


def test_logs_that_cannot_teach_are_refused_at_once(project):
    assert "`longhist ingest`" in project.fail("train")
    project.log("1.csv", [event("1", when, clicked=0) for when in range(9)])
    project.load()
    assert "Map `clicked`" in project.fail("train")
    assert "inside the lag" in project.fail("train", "--until", datetime.now().astimezone(), exit_code=2)
    project.configure(model="vector_width = 16")
    assert "need a vector of 72 numbers" in project.fail("train", exit_code=2)


def test_width_depth_and_the_vectors_size_are_settings(project):
    project.configure(model="width = 192\noffline_layers = 4\nvector_width = 256")
    size = project.warehouse.models.manifest(project.new_model()).size
    assert (size.width, size.heads, size.offline_layers, size.vector_width) == (192, 3, 4, 256)


def test_train_says_how_long_it_will_take_and_that_the_log_is_too_small_for_the_size(logged):
    configure(logged, "width = 192\npretrain_epochs = 0\nmax_training_tokens = 700")
    result = logged.invoke("train", "--json")
    assert "far too few for a model 192 wide" in result.stderr
    assert 'Set size = "small"' in result.stderr
    assert "training will take about" in result.stderr
    assert 200 < json.loads(result.stdout)["tokens"] < 900
    assert "too few impressions to validate on" in json.loads(result.stdout)["summary"]


def test_surface_that_pre_training_lacked_is_taken_in(logged):
    configure(logged, "organic_events = false")
    without = logged.run("train")["model_version"]
    configure(logged)
    manifest = logged.warehouse.models.manifest(logged.run("train", "--pretrained-by", without)["model_version"])
    assert manifest.surfaces == {"feed": "ads", "shop": "ads", "query": "organic"}

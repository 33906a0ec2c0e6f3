"""The thread that feeds a GPU only copies and launches, and workers change no result."""

import contextlib
import inspect
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up_events import made_up_timelines, manifest_of, random_model, trained_on
from simulated_gpu import DEVICE, SimulatedGpu, as_on_a_gpu

from longhist.jobs.training.settings import for_retrieval
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inference.prediction import Impressions, Predictor
from longhist.model.manifest import ModelError, Variant
from longhist.model.training.backbone import Backbone
from longhist.model.training.checkpoint import Checkpoint, Progress
from longhist.model.training.finetuning import finetuning_of
from longhist.model.training.loop import Training
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe
from longhist.model.training.stepper import Stepper
from longhist.model.workers import in_parallel

HOST_WORK = {"tokenizer", "hashing", "keys", "history", "summary", "table", "features", "attention", "cuda"}
CHUNKS = [made_up_timelines(seed, [30, 1, 60, 12]) for seed in range(3)]
WAITS = {
    "item": lambda x: x[0].item(),
    "cpu": lambda x: x.cpu(),
    "if": lambda x: bool(x.any()),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "mask to set": lambda x: x.index_put_([x > 0], x.sum()),
    "numpy index": lambda x: x[np.arange(2)],
    "as_tensor": lambda x: torch.as_tensor(np.arange(2), device=x.device),
    "tensor": lambda x: torch.tensor([1, 2], device=x.device),
    "unpinned": lambda x: torch.ones(2).to(x.device, non_blocking=True),
}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("longhist.model.inference.runner.TOKENIZED_AT_ONCE", 100)
    return SimulatedGpu(monkeypatch)


@pytest.fixture(params=[0, 3], ids=["watching the workers' part too", "with workers"])
def workers(request, monkeypatch):
    monkeypatch.setattr("longhist.model.workers.GPU_WORKERS", request.param)
    return request.param


def on_gpu(model):
    for encoder in filter(None, (model.to(DEVICE).offline, model.runtime)):
        as_on_a_gpu(encoder)
    return model


def impressions_of(chunk):
    return Impressions(chunk, np.flatnonzero(chunk.tokens(manifest_of().surfaces) == 2))


def assert_host_work_is_where_it_belongs(gpu, workers):
    assert gpu.launches > 100
    assert (not HOST_WORK & gpu.modules_run()) if workers else "tokenizer" in gpu.modules_run()


@pytest.mark.parametrize("name", WAITS)
def test_simulated_gpu_refuses_what_would_wait(gpu, name):
    WAITS[name](torch.ones(4))
    with pytest.raises(RuntimeError), gpu.watching():
        WAITS[name](torch.ones(4, device=DEVICE))


def test_encoding_never_waits_for_the_gpu(gpu, workers):
    encoder = BatchEncoder(on_gpu(random_model(manifest_of())), ())
    with gpu.watching():
        coming = list(encoder.encode_each(CHUNKS))
    assert not gpu.queued_at_waits
    assert [len(vectors.result()) for vectors in coming] == [4, 4, 4]
    assert_host_work_is_where_it_belongs(gpu, workers)


@pytest.mark.parametrize("architecture", ["split", "runtime_only", "no_aware"])
def test_predicting_never_waits_for_the_gpu(gpu, workers, architecture):
    predictor = Predictor(on_gpu(random_model(manifest_of(Variant(architecture=architecture)))), ())
    asked = list(map(impressions_of, CHUNKS[:2]))
    with gpu.watching():
        coming = list(predictor.predict_each(asked))
    assert not gpu.queued_at_waits
    assert [len(chances.result()) for _, chances in coming] == [len(each.rows) for each in asked]
    assert_host_work_is_where_it_belongs(gpu, workers)


@pytest.mark.parametrize("stage", ["pre-training", "clicks", "retrieval"])
def test_training_waits_for_a_loss_only_when_the_next_step_is_queued(gpu, workers, stage, monkeypatch, tmp_path):
    monkeypatch.setattr("longhist.model.training.stepper.tune_for_training", as_on_a_gpu)
    # The meta device has no autocast, and Adam does not know that it has fused kernels.
    monkeypatch.setattr(Stepper, "autocast", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(inspect.getmodule(torch.optim.Adam), "_device_dtype_check_for_fused", lambda _: None)
    manifest, recipe = for_retrieval(manifest_of()) if stage == "retrieval" else manifest_of(), Recipe(batch_tokens=110)
    model, chunk = random_model(manifest), made_up_timelines(0, [60] * 3)
    objective = Pretraining(Backbone(manifest), manifest) if stage == "pre-training" else finetuning_of(model)
    stepper, checkpoint = (
        Stepper(objective.to(DEVICE), manifest, recipe, DEVICE),
        Checkpoint(tmp_path, seconds_apart=1e9),
    )
    settings = {"manifest": manifest, "recipe": recipe, "tokens": 300, "population": model.population}
    training = Training(**settings, corpus=lambda _: [chunk], device=DEVICE, checkpoint=checkpoint)
    with gpu.watching():
        list(training._epochs(stepper, objective, Progress(stage), 1))
    assert [queued > 100 for queued in gpu.queued_at_waits] == [True, True, False]  # nothing follows the last
    assert_host_work_is_where_it_belongs(gpu, workers)


def test_workers_change_no_vector_and_no_prediction(monkeypatch):
    monkeypatch.setattr("longhist.model.inference.prediction.IMPRESSIONS_AT_ONCE", 25)
    monkeypatch.setattr("longhist.model.inference.runner.TOKENIZED_AT_ONCE", 100)
    model = random_model(manifest_of(max_tokens=60))
    vectors = [BatchEncoder(model, ()).encode(chunk) for chunk in CHUNKS]
    chances = [Predictor(model, ()).predict(chunk, impressions_of(chunk).rows) for chunk in CHUNKS]

    monkeypatch.setattr("longhist.model.workers.CPU_WORKERS", 3)
    assert np.array_equal([coming.result() for coming in BatchEncoder(model, ()).encode_each(CHUNKS)], vectors)
    parts = list(Predictor(model, ()).predict_each(map(impressions_of, CHUNKS)))
    assert np.array_equal(np.concatenate([coming.result() for _, coming in parts]), np.concatenate(chances))


def test_training_with_workers_that_is_stopped_resumes_to_the_weights_of_one_without(monkeypatch, tmp_path):
    manifest, corpus, recipe = (
        manifest_of(),
        made_up_timelines(0, [30] * 8),
        Recipe(batch_tokens=100, finetune_epochs=1),
    )
    expected = trained_on(corpus, manifest, recipe, tmp_path / "whole")

    def die(progress, _):
        if (progress.stage, progress.step) in stops:
            stops.remove((progress.stage, progress.step))
            raise OSError("killed")

    stops, threads = [("pre-training", 3), ("fine-tuning", 2)], threading.active_count()
    monkeypatch.setattr("longhist.model.workers.CPU_WORKERS", 3)
    monkeypatch.setattr("made_up_events.Checkpoint", lambda file, **_: Checkpoint(file, seconds_apart=0))
    while stops:
        with contextlib.suppress(OSError):
            trained_on(corpus, manifest, recipe, tmp_path / "stopped", on_step=die)
            pytest.fail("it was not stopped")
    resumed = trained_on(corpus, manifest, recipe, tmp_path / "stopped")
    torch.testing.assert_close(resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert resumed.losses == expected.losses
    assert threading.active_count() <= threads


def test_loss_that_is_read_late_still_keeps_spoilt_weights_out_of_the_checkpoint(monkeypatch, tmp_path):
    monkeypatch.setattr("longhist.model.workers.CPU_WORKERS", 3)
    monkeypatch.setattr("made_up_events.Checkpoint", lambda file, **_: Checkpoint(file, seconds_apart=0))
    monkeypatch.setattr(Pretraining, "forward", lambda self, _: {"any": self.backbone.user.weight.sum() * torch.nan})
    with pytest.raises(ModelError, match="no longer finite"):
        trained_on(CHUNKS[0], manifest_of(), replace(Recipe(), batch_tokens=50), tmp_path)
    assert not list(tmp_path.iterdir())


def test_workers_keep_the_order_stay_a_few_items_ahead_and_pass_on_an_error():
    drawn, first_may_end = [], threading.Event()

    def work(item):
        assert item or first_may_end.wait(60)  # so the second ends before the first
        first_may_end.set()
        return 1 / (5 - item)

    results = in_parallel(work, (drawn.append(item) or item for item in range(100)), 2)
    assert [next(results) for _ in range(5)] == [1 / 5, 1 / 4, 1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(drawn) == 8

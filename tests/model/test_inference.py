"""Each fast path against the plain fp32 model, on trained weights. With a GPU, the same tests run on it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up_events import (
    made_up_rows,
    made_up_timelines,
    manifest_of,
    random_model,
    timelines_of,
    trained_on,
)
from torch.utils._python_dispatch import TorchDispatchMode

from longhist.model import weights
from longhist.model.fast.agreement import agrees
from longhist.model.fast.apply import tune
from longhist.model.fast.fidelity import sound_precisions
from longhist.model.fast.precision import precisions_for
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.manifest import SIZES, ModelError
from longhist.model.network import Model
from longhist.model.training.recipe import Recipe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Just wide enough for the lower precisions."""
    folder, corpus = tmp_path_factory.mktemp("model"), made_up_timelines(0, [40] * 60)
    # With no counters in the vector: they are exact on every path, and would hide a part of the difference.
    manifest = manifest_of(width=256, heads=4, runtime_layers=1, state_width=128, factors=0, counter_cells=0)
    recipe = Recipe(learning_rate=1e-3, batch_tokens=256, finetune_epochs=2)
    result = trained_on(corpus, manifest, recipe, folder, DEVICE)
    assert result.losses["click"] < 0.7
    weights.save(result.model, manifest, folder)
    return folder


@pytest.fixture(scope="module")
def histories():
    return made_up_timelines(1, [1, 2, 700, 3, 17, 130, 1, 64, 9])


@pytest.fixture(scope="module")
def plain(trained, histories):
    return BatchEncoder.load(trained, device="cpu", plain=True).encode(histories)


def encoder_in(precision, folder):
    model = weights.load(folder, DEVICE)
    if precision not in [*precisions_for(model.manifest, DEVICE), "bf16"]:
        pytest.skip(f"this device has no {precision}")
    return BatchEncoder(model, [precision])


@pytest.mark.parametrize("precision", ["int8", "fp8", "bf16", "fp32"])
def test_fast_path_equals_the_plain_model_whoever_shares_the_batch(trained, histories, plain, precision):
    encoder = encoder_in(precision, trained)
    together = encoder.encode(histories)
    order = np.random.default_rng(0).permutation(len(histories))
    assert agrees(together, plain)
    assert agrees(encoder.encode(histories.take(order)), plain[order])
    assert agrees(np.concatenate([encoder.encode(histories.take(np.array([user]))) for user in order]), plain[order])
    assert encoder.runner.precision == precision


def test_default_path_equals_the_plain_model_on_a_history_that_fills_the_window(trained):
    histories = made_up_timelines(2, [5200, 30, 60])
    assert histories.total(histories.tokens(manifest_of().surfaces))[0] > 8192
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            nonlocal largest
            result = function(*arguments, **keywords or {})
            largest = max(largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        on_cpu = BatchEncoder.load(trained, device="cpu").encode(histories)
    assert 0 < largest <= 8192 * 1024  # the feed-forward's; nothing is tokens by tokens
    plain = BatchEncoder.load(trained, device=DEVICE.type, plain=True).encode(histories)
    assert agrees(on_cpu, plain)
    assert agrees(BatchEncoder.load(trained).encode(histories), plain)


def test_precision_that_strays_is_struck_from_the_version_and_the_next_is_used(trained, histories):
    model = weights.load(trained, torch.device("cpu"))
    sample = histories.newest(model.manifest.surfaces, 100)
    rows = np.flatnonzero(sample.tokens(model.manifest.surfaces) == 2)
    assert {"int8", "bf16"} <= set(sound_precisions(model, sample, rows))

    for block in model.offline.blocks:  # the same function, with one channel a thousand times the others
        block.feed_forward_norm.weight[0] *= 1000
        block.up.weight[:, 0] /= 1000
    sound = sound_precisions(model, sample, rows)
    assert "int8" not in sound
    assert precisions_for(replace(model.manifest, precisions=sound), torch.device("cpu"))[0] in ("bf16", "fp32")


def test_start_up_check_passes_over_a_path_that_is_wrong(trained, histories, plain, monkeypatch):
    def miscompiled(encoder, precision, **options):
        tune(encoder, "fp32", **options)
        if precision != "fp32":
            encoder.widen.weight[:8] = 1

    model = weights.load(trained, DEVICE)
    encoder = BatchEncoder(model, ())
    monkeypatch.setattr("longhist.model.inference.runner.tune", miscompiled)
    encoder.runner.unchecked = ["bf16", "fp32"]
    assert agrees(encoder.encode(histories), plain)
    assert encoder.runner.precision == "fp32"


def test_batch_is_halved_when_memory_runs_out(trained, histories, plain):
    model = weights.load(trained, torch.device("cpu"))
    encoder = BatchEncoder(model)

    def limit(_, arguments):
        if len(arguments[0].tokens_TI) > 1300:
            raise torch.OutOfMemoryError

    model.offline.register_forward_pre_hook(limit)
    assert agrees(encoder.encode(histories), plain)
    assert encoder.runner.batch_tokens < 1300


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_promised_gpu_that_is_absent_fails(trained):
    with pytest.raises(ModelError, match="finds no CUDA GPU"):
        BatchEncoder.load(trained, device="cuda")


def test_words_ignore_case_and_unicode_form_and_a_bad_embedding_spoils_nobody():
    encoder = BatchEncoder(random_model(manifest_of(text_width=2)))
    (row,) = made_up_rows(0, [1])
    changes = [
        {"text": "Straße Café"},
        {"text": "STRASSE, cafe\u0301!"},
        {"text": "Straße Café", "text_embedding": [float("nan"), 1]},
        {"text": "Straße Café", "text_embedding": [3, 4]},
        {"text": "word " * 1_000_000},
    ]
    vectors = encoder.encode(timelines_of([row | change | {"user": str(n)} for n, change in enumerate(changes)]))
    assert np.isfinite(vectors).all()
    assert [np.allclose(vector, vectors[0], atol=1e-5) for vector in vectors] == [True, True, True, False, False]


def test_paper_size_has_about_200_million_parameters_outside_its_tables():
    with torch.device("meta"):
        model = Model(replace(manifest_of(), size=SIZES["paper"].as_published()))
    count = sum(weight.numel() for name, weight in model.named_parameters() if not name.startswith("embeddings."))
    assert (len(model.offline.blocks), len(model.runtime.blocks), model.runtime.window) == (10, 5, 20)
    assert 195e6 < count < 205e6
    assert (model.manifest.width, model.head, model.offline.interests) == (1024, None, None)


def test_every_size_keeps_its_vector_within_the_limit():
    assert [size.vector_width for size in SIZES.values()] == [1024, 1024, 1024, 128]


def test_newer_format_is_refused_by_name(trained, tmp_path):
    text = (trained / "manifest.json").read_text().replace('"format_version": 2', '"format_version": 3')
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(ModelError, match="format version 3"):
        BatchEncoder.load(tmp_path)

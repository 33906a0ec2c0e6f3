"""The GPU's layers on a CPU: Dynamo traces and guards them as it would there, and their operators run unfused."""

import numpy as np
import pytest
import torch
from made_up_events import made_up_timelines, manifest_of, outputs_of, random_model
from torch.nn.attention import flex_attention

from longhist.model.fast import cuda, layer_check
from longhist.model.fast.apply import apply_compiled_layers, apply_recomputation
from longhist.model.fast.layer_check import KernelError
from longhist.model.inference.runner import Runner
from longhist.model.inputs.views import Views


class Compiler:
    """In Inductor's place. `spoil` miscompiles: it changes the first result of what is compiled from then on."""

    def __init__(self):
        self.compilations, self.spoil = 0, None

    def __call__(self, graph, _inputs):
        self.compilations, spoil = self.compilations + 1, self.spoil

        def run(*inputs):
            first, *others = graph(*inputs)
            return spoil(first) if spoil else first, *others

        return run


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # which refuses gradients on a CPU
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=(compiler := Compiler())):
        yield compiler
    torch.compiler.reset()


def requests_of(model, lengths):
    timelines = made_up_timelines(3, lengths)
    rows = np.flatnonzero(timelines.tokens(model.manifest.surfaces) == 2)
    return timelines, Views.of_requests(timelines, model.manifest, rows)


def one_pass(model, encoder, lengths=(30, 5)):
    timelines, views = requests_of(model, lengths)
    return model.encode(encoder, model.events(timelines.events), views.tokens()[1]).outputs_VO


def test_one_compilation_gives_the_plain_outputs_of_both_encoders_for_any_batch(compiler):
    model = random_model(manifest_of())
    work = [
        (Runner(model, encoder, ()), *requests_of(model, lengths))
        for encoder in (model.offline, model.runtime)
        for lengths in ([3], [200, 2, 60])
    ]
    expected = [outputs_of(*each) for each in work]
    for encoder in (model.offline, model.runtime):
        apply_compiled_layers(encoder, torch.float32, frozen=True)
    torch.testing.assert_close([outputs_of(*each) for each in work], expected, atol=1e-3, rtol=0)
    assert compiler.compilations == 1


@pytest.mark.parametrize("part", ["offline", "runtime"])
def test_listed_blocks_hold_every_key_in_a_heads_band_and_are_the_same_backwards(part):
    """Unfused attention ignores the lists."""
    model = random_model(manifest_of(heads=8, runtime_alibi=True))
    encoder = getattr(model, part)
    apply_compiled_layers(encoder, torch.float32)
    band_H11 = torch.as_tensor(encoder.planner.args[0].keywords["band_H"])[:, None, None]
    for _, attend in encoder.planner(encoder, requests_of(model, [500, 2, 60])[1].tokens()[1]).layers:
        query_Q1, key_K = torch.arange(len(attend.position_Q))[:, None], torch.arange(len(attend.position_K))
        seen_HQK = attend.sees(0, 0, query_Q1, key_K) & (attend.position_Q[:, None] - attend.position_K <= band_H11)
        needed_HMN = seen_HQK.unflatten(2, (-1, cuda.BLOCK)).any(3).unflatten(1, (-1, cuda.BLOCK)).any(2)
        listed_HMN = attend.block_mask().to_dense()[0].bool()
        assert (listed_HMN >= needed_HMN).all()
        assert listed_HMN.sum() <= 1.5 * needed_HMN.sum()
        backwards = flex_attention.BlockMask.from_kv_blocks(attend.query_counts_1HN, attend.query_blocks_1HNM)
        assert torch.equal(backwards.to_dense()[0].bool(), listed_HMN.mT)


def test_later_compilation_is_checked_too_and_fails_each_time_it_runs(compiler):
    model = random_model(manifest_of())
    apply_compiled_layers(model.offline, torch.float32, frozen=True)
    with torch.inference_mode():
        one_pass(model, model.offline)
    compiler.spoil = lambda x: x.index_fill(0, torch.tensor(7), 0)
    for _ in range(2):
        with pytest.raises(KernelError, match="wrong"):
            one_pass(model, model.offline)
    assert compiler.compilations == 2


def test_training_has_the_plain_gradients_and_refuses_a_wrong_backward_pass(compiler):
    model = random_model(manifest_of()).requires_grad_(True)

    def gradients():
        return torch.autograd.grad(one_pass(model, model.offline).sin().mean(), list(model.offline.parameters()))

    plain = gradients()
    apply_compiled_layers(model.offline, torch.float32)
    apply_recomputation(model.offline)
    torch.testing.assert_close(gradients(), plain, atol=1e-5, rtol=1e-3)
    assert compiler.compilations == 1

    torch.compiler.reset()
    compiler.spoil = lambda x: 2 * x - x.detach()
    with pytest.raises(KernelError, match="gradient"):
        gradients()


def test_rounding_in_bf16_is_far_from_failing_the_check(compiler, monkeypatch):
    monkeypatch.setattr(layer_check, "MAX_ERROR", layer_check.MAX_ERROR / 3)
    model, checked = random_model(manifest_of(width=256, heads=4)).requires_grad_(True), len(cuda._checked)
    apply_compiled_layers(model.offline, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        one_pass(model, model.offline, [120, 5])
    assert len(cuda._checked) == checked + 1


def test_attention_never_runs_unfused(monkeypatch):
    model = random_model(manifest_of())
    apply_compiled_layers(model.offline, torch.float32, frozen=True)
    with torch.compiler.set_stance("force_eager"), pytest.raises(KernelError, match="unfused"):
        one_pass(model, model.offline)
    torch.compiler.reset()
    monkeypatch.setattr(cuda, "MAX_COMPILATIONS", 0)
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        one_pass(model, model.offline)

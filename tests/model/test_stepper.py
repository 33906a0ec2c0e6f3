"""Running out of memory, which a raised error stands for, and the averaging between processes."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from made_up_events import made_up_timelines, manifest_of
from processes import LOOPBACK

from longhist.model.manifest import ModelError
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import batches
from longhist.model.training.loop import ALL_TIME
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe
from longhist.model.training.stepper import Stepper


def pretrained(seed=0, fails_in=None, failures=1):
    """The weights and buffers after three steps, and how many values the last step kept for its backward pass."""
    torch.manual_seed(0)
    manifest, corpus, rng = manifest_of(), made_up_timelines(seed, [40] * 30), np.random.default_rng(0)
    objective, kept = Pretraining(Backbone(manifest), manifest), []
    stepper = Stepper(objective, manifest, Recipe(batch_tokens=300), torch.device("cpu"))

    def run_out(*_):
        nonlocal failures
        if kept and (failures := failures - 1) >= 0:
            raise torch.OutOfMemoryError

    def keep(tensor):
        kept[-1] += tensor.numel()
        return tensor.detach()

    if fails_in == "forward":
        objective.register_forward_hook(run_out)
    if fails_in == "backward":  # when the later layers already have their gradients
        objective.backbone.encoder.widen.weight.register_hook(run_out)
    for step, batch in zip(range(3), batches(lambda _: [corpus], manifest, ALL_TIME, 300, rng), strict=False):
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, torch.Tensor.detach):
            stepper.step(stepper.prepare(batch, np.random.default_rng(step)), 1e-2)
    return objective.state_dict(), kept[-1]


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_running_out_of_memory_gives_the_same_weights_with_less_memory(fails_in):
    (expected, all_kept), (weights, kept) = pretrained(), pretrained(fails_in=fails_in)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert kept < 0.7 * all_kept


def test_batch_that_cannot_fit_names_the_setting():
    with pytest.raises(ModelError, match=r"Lower model\.batch_tokens"):
        pretrained(fails_in="forward", failures=2)


def train_twice(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.init_process_group("gloo", f"file://{folder}/group", timedelta(minutes=2), world_size=2, rank=rank)
    torch.save([pretrained(rank)[0], pretrained(rank, "backward" if rank else None)[0]], folder / str(rank))
    dist.destroy_process_group()


@pytest.mark.slow
def test_processes_stay_in_step_when_one_runs_out_of_memory(tmp_path):
    code = "import pathlib, sys, test_stepper; test_stepper.train_twice(int(sys.argv[1]), pathlib.Path(sys.argv[2]))"
    here = Path(__file__).parent
    path = os.pathsep.join([str(here), str(here.parent), os.environ.get("PYTHONPATH", "")])
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, rank, tmp_path], env=os.environ | {"PYTHONPATH": path})
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    (expected, *others), more = torch.load(tmp_path / "0"), torch.load(tmp_path / "1")
    for weights in others + more:
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    name = "backbone.encoder.blocks.0.up.weight"
    assert not torch.equal(expected[name], pretrained(0)[0][name])

"""The counter head is fitted by itself, before fine-tuning."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up_events import made_up_timelines, manifest_of, random_model, trained_on

from longhist.model.training import counter_head
from longhist.model.training.batches import batches
from longhist.model.training.census import count_population
from longhist.model.training.finetuning import finetuning_of
from longhist.model.training.loop import ALL_TIME
from longhist.model.training.recipe import RECIPES


def examples_of(model, timelines):
    objective, rng = finetuning_of(model), np.random.default_rng(0)
    return (
        objective.prepare(batch, rng) for batch in batches(lambda _: [timelines], model.manifest, ALL_TIME, 256, rng)
    )


def test_head_alone_learns_tastes_that_hold_for_other_users_and_fine_tuning_leaves_it_as_it_is(tmp_path):
    manifest, timelines = manifest_of(counter_cells=128), made_up_timelines(0, [60] * 60)
    recipe = replace(RECIPES["tiny"], batch_tokens=1024, pretrain_epochs=0, finetune_epochs=1)
    slow, fast = (trained_on(timelines, manifest, replace(recipe, finetune_pace=p), tmp_path).model for p in (0.1, 1))
    torch.testing.assert_close(slow.head.counters.state_dict(), fast.head.counters.state_dict(), rtol=0, atol=0)
    assert not slow.towers.gate.equal(fast.towers.gate)

    found = [each for each in examples_of(fast, made_up_timelines(1, [60] * 20)) if each]
    logits = torch.cat([fast.head.counters(each.features, np.arange(len(each.rows)))[each.in_order] for each in found])
    clicked = torch.tensor(np.concatenate([each.clicked for each in found]), dtype=torch.float32)
    constant = torch.nn.functional.binary_cross_entropy(clicked.mean().expand_as(clicked), clicked)
    assert torch.nn.functional.binary_cross_entropy_with_logits(logits, clicked) < 0.9 * constant


@pytest.mark.parametrize(("block_values", "is_read_to_its_end"), [(10**9, True), (20_000, False)])
def test_it_reads_a_small_log_once_and_only_the_start_of_a_large_one(monkeypatch, block_values, is_read_to_its_end):
    monkeypatch.setattr(counter_head, "BLOCK_VALUES", block_values)
    model, timelines = random_model(manifest_of()), made_up_timelines(0, [40] * 60)
    model.population, before = count_population([timelines], model.manifest), model.head.counters.kinds.clone()
    examples = examples_of(model, timelines)
    counter_head.fit_counter_head(model.head.counters, examples, 0.01, np.random.default_rng(0))
    assert (len(list(examples)) < 5) == is_read_to_its_end
    assert not model.head.counters.kinds.equal(before)

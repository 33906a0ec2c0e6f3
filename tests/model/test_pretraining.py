from types import SimpleNamespace

import numpy as np
import pytest
import torch
from made_up_events import made_up_timelines, manifest_of

from longhist.model.inputs.history import NEVER
from longhist.model.inputs.tokenizer import tokenize
from longhist.model.inputs.views import GRID, Views, request_cutoffs
from longhist.model.training.backbone import Backbone
from longhist.model.training.pretraining import Frequencies, Pretraining, Retrievals, SurfaceHeads


def retrieval_loss(identity, owner):
    """Two states, whose targets are the first two items."""
    torch.manual_seed(0)
    manifest = manifest_of()
    backbone, heads, states, items = Backbone(manifest), SurfaceHeads(manifest), torch.randn(2, 40), torch.randn(3, 16)
    asked = Retrievals.of(np.arange(2), np.arange(len(identity)), np.array(identity), np.array(owner))
    return heads.retrieval_loss(backbone, states, SimpleNamespace(item_EI=items[identity]), asked).item()


def test_users_own_targets_are_negatives_only_where_someone_else_engaged_with_them():
    assert retrieval_loss([0, 1], owner=[0, 0]) == 0
    between_users = retrieval_loss([0, 1], owner=[0, 1])
    assert between_users > 0
    assert retrieval_loss([0, 1, 0, 1], owner=[0, 0, -1, -1]) == pytest.approx(between_users)
    assert retrieval_loss([0, 1, 2], owner=[0, 1, -1]) > between_users


def test_frequency_estimate_finds_how_often_a_target_is_in_a_batch():
    frequencies = Frequencies()
    for step in range(1, 401):
        found = frequencies.log_q(torch.tensor([target for target in (1, 4, 10) if step % target == 0]))
    torch.testing.assert_close(found.exp(), torch.tensor([1, 1 / 4, 1 / 10]))


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_pretraining_sees_every_click_that_had_come_in_one_pass_a_user(seed):
    manifest, timelines = manifest_of(), made_up_timelines(seed, [80, 30])
    timelines = timelines.unclicked(timelines.click_times - GRID > timelines.times)
    backbone = Backbone(manifest)
    events = backbone.embeddings(tokenize(timelines.events, manifest))
    rows, tokens = Pretraining(backbone, manifest).views(timelines, np.arange(110))
    states = backbone.encoder(backbone.embeddings.of_tokens(events, tokens), tokens)
    assert len(rows) > 60
    assert len(set(tokens.segment_start)) == 2
    assert (
        timelines.click_times[timelines.click_times != NEVER] > timelines.times[timelines.click_times != NEVER]
    ).any()

    for row, state in zip(rows[::4], states[::4], strict=True):
        alone = np.array([row])
        request = np.where(timelines.tokens(manifest.surfaces)[alone] == 2, alone, -1)
        cutoff, _ = request_cutoffs(timelines, manifest, alone)
        _, tokens = Views(timelines, manifest, timelines.owner[alone], cutoff, request=request).tokens()
        expected = backbone.encoder(backbone.embeddings.of_tokens(events, tokens), tokens)[0]
        torch.testing.assert_close(state, expected, atol=1e-5, rtol=0)

import numpy as np
import pytest
import torch
from made_up_events import START, manifest_of, timelines_of

from longhist.model.inputs.tokenizer import tokenize
from longhist.model.network import Embeddings
from longhist.model.training.backbone import Backbone
from longhist.model.training.pretraining import Frequencies, Heads
from longhist.model.training.tables import ORGANIC_WORTH, Uses


def retrieval_loss(identity, owner):
    """Two states, whose targets are the first two items."""
    torch.manual_seed(0)
    manifest = manifest_of()
    backbone, heads, states, items = Backbone(manifest), Heads(manifest), torch.randn(2, 32), torch.randn(3, 16)
    return heads.retrieval(backbone, states, items[identity], np.array(identity), np.array(owner)).item()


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


def test_rows_uses_count_organic_events_for_more_and_strangers_for_nothing():
    manifest = manifest_of()
    said = [("feed", "shoes"), ("query", "shoes"), ("feed", "hat"), ("query", "stranger")]
    rows = [{"user": "1", "timestamp": START + n, "surface": on, "text": text} for n, (on, text) in enumerate(said)]
    timelines, uses = timelines_of(rows), Uses(Embeddings(manifest))
    uses.count(tokenize(timelines.events, manifest), timelines.tokens(manifest.surfaces)[:3])
    assert sorted(uses.terms[uses.terms > 0].tolist()) == [1, 1 + ORGANIC_WORTH]
    assert not uses.ids.any()

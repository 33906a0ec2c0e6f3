"""The cache of keys and values saves work, and changes no score."""

from datetime import timedelta

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_events import made_up_rows, manifest_of, random_model

from longhist.model import Scorer
from longhist.model.fast import returning
from longhist.model.inference.catalog import Catalog
from longhist.model.manifest import Variant

ROWS = made_up_rows(0, [80])
EVENTS = [
    row | {"timestamp": ROWS[0]["timestamp"] + timedelta(minutes=number), "clicked_at": None, "request_id": None}
    for number, row in enumerate(ROWS)
]
CANDIDATES = [{"item_id": f"item{number}"} for number in range(3)]
LAYERS, WINDOW = 3, 10


def scorer_of(precisions=("fp32",), alibi=False, **options):
    """Its layers count for as much as a trained model's. `computed` has the tokens that each was given."""
    variant = Variant(recent_tokens=LAYERS * WINDOW)
    model = random_model(manifest_of(variant, runtime_layers=LAYERS, runtime_alibi=alibi, width=256))
    for block in model.runtime.blocks:
        block.out.weight *= 30
        block.sharpness += 3 + torch.randn_like(block.sharpness) / 2
        for norm in (block.attention_norm, block.feed_forward_norm):
            norm.weight += torch.randn_like(norm.weight) / 5
    scorer = Scorer(model, Catalog(), precisions, **options)
    scorer.computed, scorer.cache = [], model.runtime.run_layers
    for block in scorer.cache.blocks if precisions else ():
        block.query_key_value = lambda x, layer=block.query_key_value: scorer.computed.append(len(x)) or layer(x)
    return scorer


def score(scorer, events):
    scorer.computed.clear()
    context = {"timestamp": EVENTS[-1]["timestamp"] + timedelta(1), "query": "wanted"}
    return scorer.score(None, events, context, CANDIDATES).tolist()


@pytest.fixture(scope="module", params=[("fp32", False), ("fp32", True), ("int8", False)], ids=str)
def scorers(request):
    precision, alibi = request.param
    return scorer_of([precision], alibi), scorer_of([precision], alibi, cache_bytes=0), scorer_of((), alibi)


@settings(max_examples=10)
@given(
    st.integers(0, 30),
    st.lists(st.tuples(st.sampled_from(["add", "add", "click", "drop", "expire"]), st.integers(0, 12)), max_size=6),
)
def test_any_sequence_of_requests_scores_as_each_would_alone(scorers, length, changes):
    cached, uncached, plain = scorers
    events = EVENTS[:length]
    for change, number in [("add", 0), *changes]:
        if change == "add":
            events, length = events + EVENTS[length : length + number // 2], length + number // 2
        elif change == "expire":
            events = events[number:]
        elif number < len(events):
            at = len(events) - 1 - number
            events = [*events[:at], *([events[at] | {"clicked": True}] if change == "click" else []), *events[at + 1 :]]
        assert score(cached, events) == pytest.approx(score(uncached, events), abs=1e-6)
    is_exact = cached._runtime.precision == "fp32"
    assert score(cached, events) == pytest.approx(score(plain, events), abs=1e-6 if is_exact else 2e-3)


def test_returning_user_costs_only_their_new_tokens_and_a_late_click_those_after_it():
    scorer, ads = scorer_of(), [event | {"surface": "feed"} for event in EVENTS]
    score(scorer, ads[:40])
    assert scorer.computed == [31, 21, 11]
    score(scorer, ads[50:])  # someone else
    score(scorer, ads[:41])
    assert scorer.computed == [3, 3, 3]  # a context, a banner and the request
    unclicked = score(scorer, ads[:41])
    assert score(scorer, [*ads[:38], ads[38] | {"clicked": True}, *ads[39:41]]) != unclicked
    assert scorer.computed == [6, 6, 6]


def test_cache_is_bounded_in_bytes_and_in_time(monkeypatch):
    scorer, users = scorer_of(cache_bytes=300_000), [EVENTS[start : start + 30] for start in (0, 50, 25)]
    for events in users:
        score(scorer, events)
    assert 150_000 < scorer.cache.nbytes <= 300_000
    score(scorer, users[2])
    assert max(scorer.computed) == 1
    score(scorer, users[0])
    assert max(scorer.computed) == 31
    monkeypatch.setattr(returning, "KEPT_SECONDS", 0)
    score(scorer, users[1])
    assert scorer.cache.nbytes == 0

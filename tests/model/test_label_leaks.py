"""Nothing said of an impression may depend on its own label, its request's or instant's, or on anything later."""

from datetime import timedelta

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from made_up_events import HOUR, made_up_rows, manifest_of, random_model, timelines_of

from longhist.model.inference.prediction import Predictor
from longhist.model.inference.runner import Runner
from longhist.model.inputs.tokenizer import tokenize
from longhist.model.inputs.views import Views, with_no_click_pending
from longhist.model.manifest import Variant
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import labels_of
from longhist.model.training.finetuning import ClickFinetuning
from longhist.model.training.pretraining import Pretraining


def locate(timelines, target):
    events = timelines.events.select(["user", "event_id"]).to_pylist()
    return events.index({"user": target["user"], "event_id": target["event_id"]})


def ads_rows(timelines, manifest):
    return np.flatnonzero(timelines.tokens(manifest.surfaces) == 2)


def pretraining(model):
    torch.manual_seed(0)
    objective = Pretraining(Backbone(model.manifest), model.manifest)

    def output(timelines, row):
        events = objective.backbone.embeddings(tokenize(timelines.events, model.manifest))
        rows, tokens = objective.views(timelines, np.arange(len(timelines.times)))
        if row not in rows:  # it is not asked while an earlier click is pending
            reject()
        states = objective.backbone.encoder(objective.backbone.embeddings.of_tokens(events, tokens), tokens)
        return states[rows.tolist().index(row)]

    return output


def finetuning(model):
    def output(timelines, row):
        rows = ads_rows(timelines, model.manifest)
        if model.manifest.variant.architecture == "ceiling":
            timelines, rows = with_no_click_pending(timelines, model.manifest, rows)
        if row not in rows:
            reject()
        objective = ClickFinetuning(model)
        examples = objective.examples(timelines, rows, labels_of(timelines), np.random.default_rng(0))
        return objective.choices(examples).logits_VN[rows.tolist().index(row), 1]

    return output


def predict(model):
    def output(timelines, row):
        rows = ads_rows(timelines, model.manifest)
        return torch.tensor(Predictor(model).predict(timelines, rows)[rows.tolist().index(row)]).logit()

    return output


def flipped(row):
    return row | {"clicked_at": None if row["clicked_at"] or row["surface"] == "query" else row["timestamp"]}


def with_another_future(rows, target, since, rng):
    """Other labels for all that is forbidden, and other events from `since` on."""
    changed = []
    for row in rows:
        same_request = row["request_id"] is not None and row["request_id"] == target["request_id"]
        if row["user"] != target["user"] or row["timestamp"] == since or (same_request and row["timestamp"] <= since):
            changed.append(flipped(row))
        elif row["timestamp"] > since and row is not target:
            changed += [flipped(row) | {"item_id": "other", "text": "other"}] * (rng.random() < 0.7)
        elif row is not target and (row["clicked_at"] or since) >= since and row["surface"] != "query":
            changed.append(row | {"clicked_at": None if row["clicked_at"] else since})  # a click still to come
        else:
            changed.append(row)
    return changed


@pytest.mark.parametrize("stage", [pretraining, finetuning, predict])
@pytest.mark.parametrize("architecture", ["split", "ceiling"])
@settings(max_examples=20, suppress_health_check=[HealthCheck.filter_too_much])
@given(seed=st.integers(0, 10**6))
@torch.no_grad()
def test_no_label_or_later_event_reaches_an_impression(stage, architecture, seed):
    rng, rows = np.random.default_rng(seed), made_up_rows(seed, [50, 8])
    output = stage(random_model(manifest_of(Variant(architecture=architecture, recent_tokens=20))))
    target = rng.choice([row for row in rows if row["surface"] == "feed"])
    one, other = timelines_of(rows), timelines_of(with_another_future(rows, target, target["timestamp"], rng))
    torch.testing.assert_close(
        output(other, locate(other, target)), output(one, locate(one, target)), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("stage", [pretraining, finetuning, predict])
@torch.no_grad()
def test_an_earlier_label_does_reach_it(stage):
    rows = [row | {"request_id": None, "clicked_at": None} for row in made_up_rows(1, [12]) if row["surface"] == "feed"]
    output = stage(random_model(manifest_of()))
    one, other = timelines_of(rows), timelines_of([flipped(rows[0]), *rows[1:]])
    assert (output(one, locate(one, rows[-1])) - output(other, locate(other, rows[-1]))).abs().max() > 1e-4


@pytest.mark.parametrize("refreshed", [False, True])
@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_offline_vector_ignores_everything_inside_the_lag(refreshed, seed):
    rng, rows = np.random.default_rng(seed), made_up_rows(seed, [90])
    model = random_model(manifest_of())
    target = rng.choice([row for row in rows[45:] if row["surface"] == "feed"]) | {"request_id": None}
    rows = [target if row["event_id"] == target["event_id"] else row for row in rows]

    def vector(rows):
        timelines = timelines_of(rows)
        impressions = ads_rows(timelines, model.manifest)
        views = Views.of_vectors(timelines, model.manifest, impressions, model.manifest.lag)
        if refreshed:
            views = Views.of_refreshes(timelines, model.manifest, impressions, np.array([6 * HOUR]), np.array([seed]))
        vectors = Runner(model, model.offline).vectors(timelines, views)
        return vectors[impressions.tolist().index(locate(timelines, target))]

    other = with_another_future(rows, target, target["timestamp"] - timedelta(days=2), rng)
    torch.testing.assert_close(vector(other), vector(rows), atol=2e-5, rtol=0)

"""One pass serves many cutoffs: each must get what a pass over its own history alone would give."""

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from made_up_events import DAY, HOUR, START, made_up_timelines, manifest_of, outputs_of, random_model, timelines_of

from longhist.model.fast.apply import apply_tiled_attention
from longhist.model.inference.prediction import Predictor
from longhist.model.inference.runner import Runner
from longhist.model.inputs.history import NEVER, Timelines
from longhist.model.inputs.tokenizer import tokenize
from longhist.model.inputs.views import CLICKED, Views, request_cutoffs
from longhist.model.manifest import Variant
from longhist.model.network.encoder import plain_plan
from longhist.model.network.interests import PRIOR_EVENTS
from longhist.model.training.finetuning import ClickFinetuning


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("max_tokens", [24, 8192])
def test_vector_at_any_cutoff_is_that_of_the_history_at_that_cutoff(seed, max_tokens):
    model = random_model(manifest_of(max_tokens=max_tokens), seed)
    manifest, timelines = model.manifest, made_up_timelines(seed, [40, 1, 25])
    cutoffs = timelines.times + np.random.default_rng(seed).choice([0, 1, -2 * DAY, DAY], len(timelines.times))
    histories = timelines.take(timelines.owner).before(cutoffs).newest(manifest.surfaces, max_tokens)
    alone = Runner(model, model.offline, ()).vectors(histories, Views.of_all(histories, manifest))
    views = Views(timelines, manifest, timelines.owner, cutoffs)
    together = Runner(model, model.offline).vectors(timelines, views)
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=0)
    assert np.array_equal(together[:, -manifest.size.counter_cells :], alone[:, -manifest.size.counter_cells :])
    assert (views.empty == (histories.lengths == 0)).all()


@pytest.mark.parametrize("seed", range(4))
def test_runtime_state_of_any_request_is_that_of_its_own_history_and_context(seed):
    model = random_model(manifest_of(Variant(recent_tokens=12)), seed)
    manifest, timelines = model.manifest, made_up_timelines(seed, [45, 2])
    rows = np.flatnonzero(timelines.tokens(manifest.surfaces) == 2)
    cutoffs, _ = request_cutoffs(timelines, manifest, rows)
    owners = timelines.take(timelines.owner[rows])
    is_request = (
        np.arange(len(owners.times))
        == (owners.offsets[:-1] + rows - timelines.offsets[timelines.owner[rows]])[owners.owner]
    )
    hidden = owners.events.set_column(
        owners.events.column_names.index("clicked_at"), "clicked_at", known_clicks(owners, cutoffs)
    )
    alone = Timelines(owners.users, hidden, owners.offsets).keep((owners.times < cutoffs[owners.owner]) | is_request)
    views = Views(alone, manifest, np.arange(len(rows)), cutoffs, request=alone.offsets[1:] - 1)
    expected = outputs_of(Runner(model, model.runtime, ()), alone, views)
    found = outputs_of(Runner(model, model.runtime), timelines, Views.of_requests(timelines, manifest, rows))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_bot_costs_four_passes_a_day_and_a_busy_person_keeps_exact_cutoffs():
    manifest = manifest_of(max_tokens=64)

    def passes_on_the_last_day(events_a_day):
        times = START + np.arange(5 * events_a_day) * DAY // events_a_day
        timelines = timelines_of([{"user": "puid:1", "surface": "feed", "timestamp": time} for time in times.tolist()])
        rows = np.arange(4 * events_a_day, 5 * events_a_day)
        return len(Views.of_vectors(timelines, manifest, rows, manifest.lag).sizes)

    assert passes_on_the_last_day(1900) == 1900
    assert passes_on_the_last_day(2100) == 5  # the day begins inside a step of the grid


@pytest.mark.parametrize("architecture", ["split", "ceiling"])
def test_predictions_do_not_depend_on_how_many_are_made_at_once(architecture, monkeypatch):
    model = random_model(manifest_of(Variant(architecture=architecture, recent_tokens=6), max_tokens=24))
    timelines = made_up_timelines(3, [5, 150, 30])
    rows = np.flatnonzero(timelines.tokens(model.manifest.surfaces) == 2)
    together = Predictor(model).predict(timelines, rows)
    monkeypatch.setattr("longhist.model.inference.prediction.IMPRESSIONS_AT_ONCE", 3)
    np.testing.assert_allclose(Predictor(model).predict(timelines, rows), together, atol=1e-5)


def test_interest_is_the_mean_of_the_items_that_its_query_finds():
    model, timelines = random_model(manifest_of()), made_up_timelines(0, [60, 9])
    interests, searches = model.offline.interests, list(model.manifest.surfaces).index("query")
    interests.queries.zero_(), interests.values.zero_(), interests.surfaces.fill_(-100)
    interests.surfaces[searches, :, 0] = interests.surfaces[:, CLICKED, 1] = 0
    items = model.embeddings(tokenize(timelines.events, model.manifest)).item_EI
    found = np.asarray(pc.equal(timelines.events["surface"], "query")), timelines.click_times != NEVER
    outputs = outputs_of(Runner(model, model.offline), timelines, Views.of_all(timelines, model.manifest))
    for user, output in enumerate(outputs):
        own = [items[events & (timelines.owner == user)] for events in found]
        expected = torch.cat([some.sum(0) / (len(some) + PRIOR_EVENTS) for some in own])
        torch.testing.assert_close(output[model.manifest.size.state_width :], expected)


def test_training_sees_vectors_of_every_age_from_the_lag_to_a_week_more():
    model, ages = random_model(manifest_of()), []
    hours = [{"user": "puid:1", "surface": "feed", "timestamp": START + hour * HOUR} for hour in range(24 * 20)]
    timelines, rows = timelines_of(hours), np.arange(24 * 10, 24 * 20)
    objective, labels = ClickFinetuning(model), np.zeros(len(hours))
    for seed in range(6):
        tokens = objective.examples(timelines, rows, labels, np.random.default_rng(seed)).cached.tokens
        ages.extend(rows - tokens.event[tokens.outputs])
    assert set(ages) == set(range(2 * 24 + 1, 9 * 24 + 1))


def known_clicks(timelines, cutoffs):
    return pc.if_else(timelines.click_times < cutoffs[timelines.owner], timelines.events["clicked_at"], None)


@pytest.mark.parametrize("part", ["offline", "runtime"])
def test_tuned_attention_has_the_plain_models_gradients(part):
    model = random_model(manifest_of()).requires_grad_(True)
    timelines, encoder = made_up_timelines(0, [150, 3, 30]), getattr(model, part)
    rows = np.flatnonzero(timelines.tokens(model.manifest.surfaces) == 2)
    _, tokens = Views.of_requests(timelines, model.manifest, rows).tokens()
    with torch.no_grad():
        inputs = model.embeddings.of_tokens(model.embeddings(tokenize(timelines.events, model.manifest)), tokens)
    direction = torch.randn(len(rows), model.manifest.size.output_width)

    def gradients():
        return torch.autograd.grad((encoder(inputs, tokens) * direction).mean(), list(encoder.parameters()))

    assert encoder.planner is plain_plan
    plain = gradients()
    apply_tiled_attention(encoder, torch.float32)
    torch.testing.assert_close(gradients(), plain, atol=1e-5, rtol=1e-3)

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_events import DAY, START, made_up_rows, manifest_of, random_model, timelines_of

from longhist.featurestore.events import Events, checked
from longhist.model import Scorer, weights
from longhist.model.inference.catalog import CATALOG_SCHEMA, Catalog
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inference.prediction import Predictor
from longhist.model.inputs.history import from_micros, to_micros
from longhist.model.inputs.requests import _READERS, read_column
from longhist.model.manifest import Variant

CONTEXT = {"timestamp": from_micros(START + 400 * DAY), "query": "wanted 1", "page": "page2"}
CANDIDATES = [{"item_id": f"item{number}", "text": f"kind{number % 3}"} for number in range(5)]
WIDTH = manifest_of().width
RECENT = made_up_rows(0, [40])
AD = {"timestamp": from_micros(START + 399 * DAY), "surface": "feed", "event_id": "7", "item_id": "12", "position": 2}


def saved(folder, variant=None, **size):
    manifest = manifest_of(variant or Variant(recent_tokens=12), **size)
    weights.save(random_model(manifest), manifest, folder)
    return folder


def vector(scorer, seed=0):
    values = np.random.default_rng(seed).normal(size=manifest_of().width).astype(np.float32)
    return SimpleNamespace(vector=values, model_version=scorer.model_version)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return Scorer.load(saved(tmp_path_factory.mktemp("model")))


def after(scorer, *events):
    return scorer.score(None, events, CONTEXT, CANDIDATES).tolist()


@pytest.mark.parametrize("architecture", ["split", "ceiling", "runtime_only", "no_aware"])
def test_score_is_the_prediction_for_the_same_impression(tmp_path, architecture):
    folder = saved(tmp_path, Variant(architecture=architecture, recent_tokens=12))
    scorer, predictor = Scorer.load(folder), Predictor.load(folder, plain=True)
    encoder = BatchEncoder.load(folder) if predictor.offline else None
    timeline = timelines_of(made_up_rows(3, [70]))
    rows = np.flatnonzero(np.asarray(timeline.events["surface"]) == "feed")
    for impression, expected in zip(
        timeline.events.take(rows).to_pylist(), predictor.predict(timeline, rows), strict=True
    ):
        now = to_micros(impression["timestamp"])
        recent = timeline.before(now).events.to_pylist()[-scorer.max_recent_events :]
        request = [
            to_micros(e["timestamp"])
            for e in recent
            if e["surface"] != "query" and e["request_id"] and e["request_id"] == impression["request_id"]
        ]
        history, found = timeline.before(min([now - 2 * DAY, *request])), None
        if encoder and len(history.events):
            stored = encoder.encode(history)[0].astype(np.float16).astype(np.float32)
            found = SimpleNamespace(vector=stored, model_version=scorer.model_version)
        assert scorer.score(found, recent, impression, [impression])[0] == pytest.approx(expected, abs=2e-5)


def test_user_with_no_vector_or_no_events_is_scored_and_each_input_counts(scorer):
    found = vector(scorer)
    requests = [
        (None, [], {}),
        (None, [], CONTEXT),
        (found, [], CONTEXT),
        (None, RECENT, CONTEXT),
        (found, RECENT, CONTEXT),
    ]
    scores = np.array([scorer.score(*request, CANDIDATES) for request in requests])
    assert (scores.dtype, scores.shape) == (np.float32, (5, 5))
    assert ((scores > 0) & (scores < 1)).all()
    assert len(np.unique(scores)) == scores.size
    assert scorer.score(found, RECENT, CONTEXT, []).shape == (0,)
    assert scorer.score_many([]) == []


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5), st.booleans()), min_size=1, max_size=4))
def test_any_batch_gives_each_request_its_own_scores(scorer, shapes):
    requests = [
        (vector(scorer, events) if known else None, RECENT[:events], CONTEXT, CANDIDATES[:ads])
        for events, ads, known in shapes
    ]
    for together, request in zip(scorer.score_many(requests), requests, strict=True):
        assert together == pytest.approx(scorer.score(*request), abs=1e-6)


def test_candidates_embedded_ahead_score_the_same_and_ignore_their_position(scorer):
    direct = scorer.score(None, RECENT, CONTEXT, CANDIDATES)
    ahead = scorer.embed([candidate | {"position": 9} for candidate in CANDIDATES])
    for some in ([3, 0, 3], np.array([4, 1]), slice(1, 3), np.array([True, False, True, False, False]), []):
        assert scorer.score(None, RECENT, CONTEXT, ahead[some]) == pytest.approx(direct[some], abs=1e-6)


def test_another_versions_vector_or_candidates_are_refused(scorer, tmp_path):
    other = Scorer.load(saved(tmp_path))
    with pytest.raises(ValueError, match=f"{other.model_version}.*{scorer.model_version}"):
        scorer.score(vector(other), [], CONTEXT, CANDIDATES)
    with pytest.raises(ValueError, match="embedded by"):
        scorer.score(None, [], CONTEXT, other.embed(CANDIDATES))


def test_order_of_the_buffer_and_what_the_request_cannot_have_seen_change_nothing(scorer):
    unseen = [AD | {"timestamp": CONTEXT["timestamp"], "clicked": 1}, AD | {"surface": "unheard of"}]
    assert after(scorer, *unseen, *RECENT[::-1]) == after(scorer, *RECENT)
    assert after(scorer, AD | {"clicked_at": CONTEXT["timestamp"]}) == after(scorer, AD)
    own = scorer.score(None, [AD | {"request_id": "r", "clicked": 1}], CONTEXT | {"request_id": "r"}, CANDIDATES)
    assert own.tolist() == after(scorer)


def test_click_counts_however_it_is_written(scorer):
    clicked, later = after(scorer, AD | {"clicked": True}), AD["timestamp"] + timedelta(seconds=5)
    assert clicked != after(scorer, AD)
    for marks in ({"clicked": 1}, {"clicked": " Yes"}, {"clicked": np.True_}, {"clicked": 1.0}, {"clicked_at": later}):
        assert after(scorer, AD | marks) == clicked
    assert after(scorer, {"timestamp": later, "impression_id": 7}, AD) == clicked
    for marks in (
        {"clicked": "0"},
        {"clicked": "false"},
        {"clicked": np.nan},
        {"clicked": pd.NA, "clicked_at": pd.NaT},
    ):
        assert after(scorer, AD | marks) == after(scorer, AD)
    for stray in ({"impression_id": "8"}, {"impression_id": "7", "surface": "shop"}):
        assert after(scorer, AD, {"timestamp": later} | stray) == after(scorer, AD)


@pytest.mark.parametrize(
    "written",
    [
        *({"item_id": value} for value in (12, 12.0, " 12 ", b"12", np.int64(12))),
        *({"timestamp": (START + 399 * DAY) // 10**power} for power in (0, 3, 6)),
        *({"timestamp": value} for value in (AD["timestamp"].isoformat(), AD["timestamp"].replace(tzinfo=None))),
        *({"timestamp": value} for value in (pd.Timestamp(AD["timestamp"]), np.datetime64(START + 399 * DAY, "us"))),
        *({"item_features": value} for value in ("a=1", '["a=1"]', {"a": 1}, ("a=1", "a=1", ""), np.array(["a=1"]))),
        {"timestamp": str((START + 399 * DAY) // 1000), "position": "2", "dwell": object()},
        dict.fromkeys(["page", "text", "context_features", "text_embedding"], np.nan) | {"device": "null"},
    ],
    ids=lambda written: " ".join(written),
)
def test_values_are_read_as_ingest_reads_them(scorer, written):
    ad = AD | {"item_features": ["a=1"]}
    assert after(scorer, ad | written) == after(scorer, ad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recent_events": [AD | {"timestamp": None}]}, "needs a timestamp"),
        ({"recent_events": [AD | {"surface": None}]}, "needs a surface"),
        ({"recent_events": [AD | {"timestamp": "yesterday"}]}, "timestamp cannot be read"),
        ({"recent_events": [AD | {"clicked": "maybe"}]}, "clicked cannot be read"),
        ({"recent_events": [AD | {"position": 0}]}, "position cannot be read"),
        ({"context": {"surface": "query"}}, "scores ads on feed, not query"),
        ({"candidates": ["item1"]}, "mappings with the event columns"),
        ({"candidates": [{"id": "item1"}]}, "mappings with the event columns"),
        ({"found": np.full(WIDTH, np.nan)}, f"{WIDTH} finite numbers"),
        ({"found": np.zeros(WIDTH - 1)}, f"{WIDTH} finite numbers"),
    ],
)
def test_bad_request_is_refused_with_the_cause(scorer, change, message):
    request = {"found": None, "recent_events": [], "context": CONTEXT, "candidates": CANDIDATES} | change
    if "found" in change:
        request["found"] = SimpleNamespace(vector=change["found"], model_version=scorer.model_version)
    with pytest.raises(ValueError, match=message):
        scorer.score(**request)


def test_catalog_fills_only_what_is_left_out_and_only_on_its_surface():
    rows = [
        {"surface": "feed", "item_id": "12", "text": "red boots"},
        {"surface": "shop", "item_id": "13", "text": "x"},
    ]
    manifest = manifest_of()
    knowing = Scorer(random_model(manifest), Catalog(pa.Table.from_pylist(rows, CATALOG_SCHEMA)))
    told = Scorer(random_model(manifest), Catalog())
    others = [{"item_id": "12", "text": "its own"}, {"item_id": "13"}, {"text": "no id"}]
    expected = told.score(None, [AD | rows[0]], CONTEXT, [rows[0], *others])
    assert np.array_equal(knowing.score(None, [AD], CONTEXT, [{"item_id": 12}, *others]), expected)


def test_threads_share_a_scorer_that_is_wide_enough_for_the_fast_kernels(tmp_path):
    scorer = Scorer.load(saved(tmp_path, width=256, heads=4))
    requests = [(vector(scorer, size), RECENT[:size], CONTEXT, CANDIDATES) for size in range(12)] * 4
    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(lambda request: scorer.score(*request), requests))
    alone = [scorer.score(*request) for request in requests[:12]]
    assert np.array(together) == pytest.approx(np.array(alone * 4), abs=1e-6)
    plain = Scorer.load(tmp_path, plain=True)
    assert np.array(alone) == pytest.approx(np.array(plain.score_many(requests[:12])), abs=2e-3)


@settings(max_examples=20)
@given(st.lists(st.integers(0, len(RECENT) - 1), max_size=30), st.randoms(use_true_random=False))
def test_any_repeats_of_recent_events_count_once(scorer, repeated, random):
    recent = [event | {"event_id": str(number) if number % 2 else None} for number, event in enumerate(RECENT)]
    copies = [recent[number] | {"clicked_at": None} for number in repeated]
    copies += [copy | {"timestamp": CONTEXT["timestamp"] - timedelta(1)} for copy in copies if copy["event_id"]]
    assert after(scorer, *random.sample(recent + copies, len(recent + copies))) == after(scorer, *recent)


def test_events_of_one_instant_that_differ_in_any_column_are_not_repeats(scorer):
    unnamed = AD | {"event_id": None}
    assert after(scorer, unnamed, unnamed | {"page": "other"}) != after(scorer, unnamed)
    assert after(scorer, unnamed, unnamed | {"clicked": True}) == after(scorer, unnamed | {"clicked": True})


WORDS = st.sampled_from(["a", "b c", "", " a", "a ", "null", "NA", "4.0", "1e+2", "x.y"])
TIMES = st.sampled_from([10**power + step for power in (9, 12, 14, 15, 16, 17, 18) for step in (-1, 1)])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("item_id", WORDS),
        ("page", WORDS),
        ("text", WORDS),
        ("timestamp", TIMES),
        ("item_features", st.lists(WORDS)),
        ("position", st.integers(1, 3)),
        ("clicked", st.booleans()),
    ],
)
@settings(max_examples=40)
@given(data=st.data())
def test_any_column_reads_as_its_values_do_one_by_one(name, values, data):
    column = data.draw(st.lists(st.none() | values, max_size=3))
    expected = [None if value is None else _READERS[name](value) for value in column]
    assert read_column([{name: value} for value in column], name) == expected


def test_events_held_by_column_score_as_their_rows_do(scorer):
    shown, click = AD | {"event_id": "live"}, {"timestamp": AD["timestamp"], "impression_id": "live"}
    rows = [checked(event) for event in [*RECENT, shown, click]]
    seeded, live = rows[:30], rows[30:]
    events = Events({name: [row.get(name) for row in seeded] for name in set().union(*seeded)}, live)
    assert list(events) == rows
    assert scorer.score(None, events, CONTEXT, CANDIDATES).tolist() == after(scorer, *rows) != after(scorer, *rows[:-1])

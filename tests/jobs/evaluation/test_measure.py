"""The measurement itself, on predictions whose worth is known."""

import dataclasses
import json
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhist.jobs.config.evaluate import EvaluateConfig
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.evaluation.compare import against_baseline, against_live
from longhist.jobs.evaluation.counting import count_before
from longhist.jobs.evaluation.measure import Predictions, measure
from longhist.jobs.evaluation.metrics import lift, quality
from longhist.jobs.evaluation.page import render
from longhist.jobs.evaluation.ranker import Rankers
from longhist.jobs.evaluation.sample import TooFewImpressionsError, draw_sample
from longhist.model.inputs.history import EVENT_SCHEMA, Timelines
from longhist.model.manifest import SIZES, Manifest

START = datetime(2026, 1, 1, tzinfo=UTC)
UNTIL, END = START + timedelta(days=3), START + timedelta(days=10)
MANIFEST = Manifest(
    surfaces={"feed": "ads", "shop": "organic"},
    target_surface="feed",
    lag=timedelta(days=2),
    size=SIZES["tiny"],
    trained_until=UNTIL,
)
QUICK = {"border_count": 32}


def impressions(seed=0, users=150, requests=2000, chance=lambda rng, count: np.full(count, 0.5)):
    """Three to a request, stamped one by one, all with the request's label. A click comes before the next stamp."""
    rng = np.random.default_rng(seed)
    owner, began, odds = (
        rng.integers(users, size=requests),
        rng.uniform(0, 10 * 86_400, requests),
        chance(rng, requests),
    )
    log = pd.DataFrame({"owner": owner, "began": began, "chance": odds, "clicked": rng.random(requests) < odds})
    log = log.reset_index(names="request").merge(pd.DataFrame({"position": [1, 2, 3]}), how="cross")
    timestamp = (START + pd.to_timedelta(log.began + log.position, "s")).dt.floor("us")
    return log.assign(
        user=np.where(log.owner % 2, "puid:", "uniq:") + "someone" + log.owner.astype(str),
        timestamp=timestamp,
        surface="feed",
        event_id=[f"{number:05}" for number in range(len(log))],
        request_id=log.request.astype(str),
        item_id=rng.integers(20, size=len(log)).astype(str),
        clicked_at=(timestamp + pd.Timedelta("10ms")).where(log.clicked),
    )


def sample_of(log, chunks=3, **settings):
    def timelines(rows):
        columns = {
            f.name: pa.array(rows[f.name], f.type) if f.name in rows else pa.nulls(len(rows), f.type)
            for f in EVENT_SCHEMA
        }
        return Timelines.from_events(pa.table(columns))

    scanned = [timelines(rows) for _, rows in log.groupby(log.owner * chunks // (log.owner.max() + 1))]
    return draw_sample(lambda: iter(scanned), MANIFEST, UNTIL, END, EvaluateConfig(**settings))


def column(sample, log, name):
    by_id = log.set_index("event_id")[name]
    return sample.predictions(lambda chunk, rows: by_id[chunk.events["event_id"].take(rows).to_pylist()], name)


def report_on(sample, prediction, manifest=MANIFEST, **others):
    return measure(Rankers(sample, QUICK), manifest, EvaluateConfig(), Predictions(prediction, **others))


def varied(rng, count):
    return rng.uniform(0.05, 0.6, count)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 2)), st.lists(st.tuples(*[st.integers(0, 5)] * 2), min_size=1))
def test_counts_are_of_strictly_earlier_rows(rows, asked):
    keys, times = np.array(rows, int).reshape(-1, 2).T
    expected = [sum(k == key and t < cutoff for k, t in rows) for key, cutoff in asked]
    assert count_before(keys, times, *np.array(asked).T).tolist() == expected


def test_counters_ignore_the_own_request_and_everything_later():
    log = impressions()
    request = log[log.request == log[log.timestamp > UNTIL + timedelta(days=4)].request.iloc[0]]
    flipped = log.assign(
        clicked_at=log.timestamp.where(~log.clicked).where(log.began >= request.began.iloc[0], log.clicked_at)
    )
    one, other = sample_of(log), sample_of(flipped)
    so_far = column(one, log, "began") <= request.began.iloc[0]
    assert one.features[so_far].equals(other.features[so_far])
    assert not one.features.equals(other.features)


def test_counters_match_counting_by_hand_and_wait_for_a_late_click():
    log = impressions()
    log["clicked_at"] += pd.Timedelta(days=1)
    sample = sample_of(log)
    for request, features in zip(
        column(sample, log, "request")[::400], sample.features[::400].to_dict("records"), strict=True
    ):
        first = log[log.request == request].iloc[0]
        mine = log[log.user == first.user]
        shown, clicks = (mine.timestamp < first.timestamp).sum(), (mine.clicked_at < first.timestamp).sum()
        old = mine[mine.timestamp < first.timestamp - MANIFEST.lag]
        assert features["recent, all: impressions"] == min(shown, 50)
        if shown <= 50:
            assert features["recent, all: engagements"] == clicks
        assert features["long-term, all: impressions"] == len(old)
        if features["position"] == 1:
            same_item = log[(log.item_id == first.item_id) & (log.timestamp < first.timestamp)]
            assert features["item: impressions"] == len(same_item)
            assert features["long-term, same item: impressions"] == (old.item_id == first.item_id).sum()


def test_no_request_is_split_between_training_fitting_and_testing():
    log = impressions()
    log.loc[log.request == 0, "timestamp"] = [UNTIL + timedelta(seconds=offset) for offset in (-1, 0, 1)]
    sample = sample_of(log)
    request, began = column(sample, log, "request"), column(sample, log, "began")
    assert 0 not in request
    assert began[~sample.tested].max() < began[sample.tested].min()
    assert sample.tested.mean() == pytest.approx(0.5, abs=0.01)


def test_cap_takes_whole_users_and_says_so():
    log = impressions()
    whole, capped = sample_of(log), sample_of(log, max_impressions=2000)
    assert (whole.is_capped, capped.is_capped) == (False, True)
    assert 2000 <= len(capped.impressions) < 2100
    assert capped.impressions.equals(whole.impressions[: len(capped.impressions)])
    assert capped.impressions.user.iloc[-1] != whole.impressions.user.iloc[len(capped.impressions)]


def test_item_counters_come_from_everyone_past_the_cap():
    log = impressions()
    whole, capped = (sample_of(log, max_impressions=limit).features.filter(like="item:") for limit in (10**6, 1000))
    assert len(capped) < len(whole) / 3
    assert capped.equals(whole[: len(capped)])


def test_baseline_finds_a_taste_that_only_old_organic_events_show():
    """Each user once bought other items of one kind, and clicks that kind now. Their own clicks are too few to tell."""
    log, rng = impressions(users=1000), np.random.default_rng(1)
    kind = rng.integers(4, size=len(log))
    clicked = rng.random(len(log)) < np.where(kind == log.owner % 4, 0.7, 0.1)
    log = log.assign(text=[f"new kind{each}" for each in kind], clicked_at=log.timestamp.where(clicked))
    bought = log.drop_duplicates("user").assign(surface="shop", timestamp=START - timedelta(days=90), item_id="old")
    bought = bought.assign(
        text="Used, Kind" + (bought.owner % 4).astype(str), clicked_at=log.clicked_at.where(log.owner < 0)
    )
    sample = sample_of(pd.concat([log, bought]))
    assert quality(sample.test, Rankers(sample, QUICK).fit().probabilities).auc > 0.75


def test_lift_is_equation_6_and_auc_counts_ties_as_half():
    rows = pd.DataFrame({"clicked": [True, False, False, True] * 5, "user": range(20)})
    before, after = np.full((1, 20), 0.5), np.tile([0.8, 0.2, 0.5, 0.5], (1, 5))
    assert lift(rows, before, after).percent == pytest.approx(100 * np.log(0.8 / 0.5))
    assert quality(rows, after).auc == pytest.approx(0.875)
    assert quality(rows, before).log_loss == pytest.approx(np.log(2))


@pytest.mark.parametrize("users", [200, 5000])
def test_interval_is_as_wide_as_the_spread_between_users_not_impressions(users):
    rng = np.random.default_rng(0)

    def draw(copies):
        clicked, after = np.repeat(rng.random(users) < 0.5, copies), np.repeat(rng.uniform(0.4, 0.6, users), copies)
        rows = pd.DataFrame({"clicked": clicked, "user": np.repeat(np.arange(users), copies)})
        return lift(rows, np.full((1, len(rows)), 0.5), after[None])

    found, deviation = draw(copies=20), 100 * 2 * np.std(np.log(2 * rng.uniform(0.4, 0.6, 10**5))) / users**0.5
    assert found.high - found.low == pytest.approx(2 * 1.96 * deviation, rel=0.2)


def test_true_chances_lift_the_ranker_and_noise_does_not():
    log = impressions(requests=5000, chance=varied)
    sample = sample_of(log)
    truth = column(sample, log, "chance")
    noise = np.random.default_rng(1).permutation(truth)
    report = report_on(
        sample,
        truth,
        by_tokens_read={0: noise, 50: (truth + noise) / 2},
        by_vector_age={timedelta(days=9): noise[sample.tested]},
        by_model_age={timedelta(days=30): noise},
        by_architecture={"runtime_only": noise},
    )
    best = lift(sample.test, np.full((1, sample.tested.sum()), truth.mean()), truth[None, sample.tested]).percent
    assert 0 < report.lift.low < best < report.lift.high * 1.2
    assert report.ablations["runtime_only"].low < 0 < report.ablations["runtime_only"].high
    assert report.by_vector_age["9 days"].percent < 0 < report.by_vector_age["2 days"].percent
    assert sum(part.impressions for part in report.by_identity.values()) == report.lift.impressions
    assert next(iter(report.importances)) == "longhist prediction"

    short, whole = report.by_history_read
    assert 0 < short.vector_adds.percent < whole.vector_adds.percent == report.vector_adds.percent
    assert (short.tokens_per_user, whole.tokens_per_user) == (50, pytest.approx(2 * len(log) / 150, abs=0.1))
    assert report.older_versions["30 days older"].high < 0
    assert report.in_place_of_counters["The model"].low > report.in_place_of_counters["The model, with no vector"].high
    assert str(report).startswith(f"The cached vector adds {report.vector_adds} points of lift. The long history pays.")
    assert re.search("<h2>(.*)</h2>", render(report))[1] == "What the cached vector adds"


def test_gate_passes_an_equal_model_and_refuses_a_worse_or_shifted_one():
    log = impressions(requests=5000, chance=varied)
    sample = sample_of(log)
    truth, request = column(sample, log, "chance"), column(sample, log, "request").astype(int)
    rankers = Rankers(sample, QUICK)

    def model(seed, error=0.05):
        return truth + np.random.default_rng(seed).normal(0, error, 5000)[request]

    # One of two equal models is always a little behind, so both orders must pass.
    assert against_live(rankers, model(1), model(2))[0]
    assert against_live(rankers, model(2), model(1))[0]
    assert against_live(rankers, model(1), model(3, error=0.5))[1].endswith("It is better.")
    for candidate, cause in [(model(3, error=1), "evaluates worse"), (model(1) + 0.3, "calibration has shifted")]:
        passes, findings = against_live(rankers, candidate, model(1))
        assert (passes, cause in findings) == (False, True), findings
    assert against_baseline(rankers, model(1))[0]
    assert not against_baseline(rankers, np.where(sample.tested, 1 - truth, truth))[0]


def test_counters_find_nothing_in_coin_flips_shared_within_a_request_but_a_leak_would_show():
    log = impressions()
    sample = sample_of(log)
    leak = np.where(log.position > 1, log.clicked, 0.5)
    report = report_on(sample, column(sample, log.assign(leak=leak), "leak"))
    assert report.baseline.auc == pytest.approx(0.5, abs=0.06)
    assert report.lift.low > 50


@pytest.mark.slow
def test_interval_holds_zero_at_least_19_times_in_20_for_a_prediction_of_pure_noise():
    missed = 0
    for seed in range(100, 200):
        log = impressions(seed)
        sample = sample_of(log)
        noise = column(sample, log.assign(noise=np.random.default_rng(seed + 1000).random(2000)[log.request]), "noise")
        found = lift(sample.test, *(Rankers(sample, {}).fit(each).probabilities for each in (None, noise)))
        missed += not found.low <= 0 <= found.high
    assert missed <= 5


def test_too_few_impressions_are_refused_with_the_counts():
    with pytest.raises(TooFewImpressionsError, match=r"later half has \d+ clicked .* earlier --until"):
        sample_of(impressions(requests=60))
    log = impressions()
    with pytest.raises(TooFewImpressionsError, match="no held-out impressions on feed from 2026-01-04"):
        sample_of(log[log.timestamp < UNTIL])


@pytest.mark.parametrize("name", ["features.parquet", "features.csv.gz"])
@pytest.mark.parametrize("keys", [["user", "event_id"], ["user", "timestamp"]])
def test_feature_table_is_joined_in_any_order_without_its_label(tmp_path, name, keys):
    log = impressions()
    table = (
        log[[*keys, "request", "clicked"]]
        .assign(slot="slot" + log.position.astype(str))
        .sample(frac=0.9, random_state=0)
    )
    table.to_parquet(tmp_path / name, index=False) if "parquet" in name else table.to_csv(tmp_path / name, index=False)
    sample = sample_of(log, features=str(tmp_path / name), join_on=keys)
    assert list(sample.features) == ["request", "slot"]
    assert np.array_equal(sample.features.request, column(sample, log, "request"))
    assert sample.without_features == len(sample_of(log).impressions) - len(sample.impressions) > 0


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda table: table.drop(columns="event_id"), UsageError, "no column event_id"),
        (lambda table: table.drop(columns="chance"), UsageError, "no features"),
        (lambda table: table.assign(user="42"), JobError, "No row .* such as puid:42"),
        (lambda table: pd.concat([table, table]), JobError, "several rows"),
        (lambda table: table.assign(tags=[["a"]] * len(table)), UsageError, 'column "tags"'),
    ],
)
def test_wrong_feature_table_is_named_with_the_cause(tmp_path, spoil, error, message):
    log = impressions()
    spoil(log[["user", "event_id", "chance"]]).to_parquet(tmp_path / "features.parquet", index=False)
    with pytest.raises(error, match=message):
        sample_of(log, features=str(tmp_path / "features.parquet"))


def test_missing_or_unreadable_feature_table_is_named(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        sample_of(impressions(), features=str(tmp_path / "features.parquet"))
    (tmp_path / "features.parquet").write_text("not Parquet")
    with pytest.raises(JobError, match="cannot be read"):
        sample_of(impressions(), features=str(tmp_path / "features.parquet"))


def test_unknown_catboost_option_is_named():
    sample = sample_of(impressions())
    with pytest.raises(JobError, match="depht"):
        Rankers(sample, {"depht": 3}).fit()


def test_page_keeps_text_as_text_fetches_nothing_and_names_no_user(tmp_path):
    markup = '<img src=x onerror="alert(1)">{{ 7 * 7 }}'
    log = impressions(chance=varied)
    log[["user", "event_id", "chance"]].assign(**{markup: log.clicked, "segment": markup}).to_parquet(
        tmp_path / "f.parquet"
    )
    sample = sample_of(log, features=str(tmp_path / "f.parquet"))
    chance = column(sample, log, "chance")
    manifest = dataclasses.replace(MANIFEST, target_surface=markup)
    report = report_on(
        sample,
        chance,
        manifest,
        by_vector_age={timedelta(days=9): chance[sample.tested]},
        by_architecture={"ceiling": chance},
    )

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page := render(report))
    assert not tags & {"img", "script", "link", "src", "href", "onerror"}
    assert sum(markup in text for text in texts) == 2
    assert {"Ablations", "By history length", "Calibration", "By the vector's age", "By account or device"} <= set(
        texts
    )
    assert "probably holds the label" in page
    assert "someone" not in page + json.dumps(dataclasses.asdict(report), default=str)


OVERLAPS = """<iframe width="390" height="9000" frameborder="0" src="report.html" onload="
const page = this.contentDocument, found = page.documentElement.scrollWidth > 390 ? ['the page'] : [];
const labels = [...page.querySelectorAll('svg text')].map(label => [label.textContent, label.getBoundingClientRect()]);
labels.forEach(([text, a], i) => labels.slice(i + 1).forEach(([, b]) => {
  if (a.left < b.right + 2 && b.left < a.right + 2 && a.top < b.bottom && b.top < a.bottom) found.push(text);
}));
document.title = JSON.stringify([labels.length, found])"></iframe>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium-headless-shell"), reason="needs Debian's chromium-headless-shell")
def test_no_chart_label_overlaps_another_on_a_phone(tmp_path):
    log = impressions(chance=varied)
    sample = sample_of(log)
    chance = column(sample, log, "chance")
    report = report_on(sample, chance, by_tokens_read={0: chance[::-1]}, by_architecture={"ceiling": chance})
    small = dataclasses.replace(report.lift, percent=-0.04, low=-0.11, high=0.11, clicks=123_456)
    (tmp_path / "report.html").write_text(render(dataclasses.replace(report, by_identity={"Account": small})))
    (tmp_path / "phone.html").write_text(OVERLAPS)
    browser = ["chromium-headless-shell", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
    shown = subprocess.run([*browser, (tmp_path / "phone.html").as_uri()], capture_output=True, text=True, check=True)
    labels, overlapping = json.loads(re.search("<title>(.*)</title>", shown.stdout)[1])
    assert (labels > 20, overlapping) == (True, [])

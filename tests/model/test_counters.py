"""The vectorised counters, against plain loops over the events."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_events import DAY, START, made_up_rows, made_up_timelines, manifest_of, random_model, timelines_of

from longhist.model.counters import features, slopes, summary, table, totals
from longhist.model.counters.population import CLICKS, FOLDS, ORGANIC, PERIODS, SHOWN, USERS, Population, folds_of
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inputs.keys import ITEM, WORD, identities, kind_of
from longhist.model.inputs.tokenizer import tokenize
from longhist.model.inputs.views import Views
from longhist.model.manifest import CELLS_PER_SET, Variant
from longhist.model.training.census import count_population


def statistics_of(timelines, manifest):
    return count_population([timelines], manifest).statistics(tokenize(timelines.events, manifest).keys)


def entries_of(statistics, row):
    return range(*statistics.keys.offsets[row : row + 2])


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), cells=st.sampled_from([8, 24, 400]))
def test_table_at_any_cutoff_holds_the_keys_of_highest_priority_with_their_counts(seed, cells):
    manifest, timelines = manifest_of(counter_cells=cells), made_up_timelines(seed, [60, 1, 25])
    statistics, cutoffs = statistics_of(timelines, manifest), timelines.times + 1
    served, tokens = Views(timelines, manifest, timelines.owner, cutoffs).tokens()
    tables = summary.parts(summary.write(statistics, tokens, manifest.size), manifest.size).tables
    organic = timelines.tokens(manifest.surfaces) == 1

    for view, row in list(enumerate(served))[::5]:
        seen = np.flatnonzero((timelines.owner == timelines.owner[row]) & (timelines.times < cutoffs[row]))
        counts, priority, last, sets = Counter(), {}, {}, defaultdict(list)
        for event in seen[organic[seen] | (timelines.click_times[seen] < cutoffs[row])]:
            for entry in entries_of(statistics, event):
                counts[key := statistics.keys.values[entry]] += 1
                weight = table.KIND_WEIGHTS[kind_of(key)] * (
                    1 + 2 * statistics.counts(statistics.key_rows[entry])[SHOWN]
                )
                priority[key], last[key] = (counts[key] * (1 + weight), entry), event
        for key in sorted(counts, key=priority.get, reverse=True):
            sets[table._address(np.array([key]), cells // CELLS_PER_SET)[0].item()].append(key)
        kept = np.array([key for keys in sets.values() for key in keys[:CELLS_PER_SET]], np.int64)

        assert np.count_nonzero(tables[view]) == len(kept)
        prints = Counter(zip(*table._address(kept, cells // CELLS_PER_SET), strict=True))
        kept = kept[
            [prints[address] == 1 for address in zip(*table._address(kept, cells // CELLS_PER_SET), strict=True)]
        ]
        found, count, is_new, _ = table.read(tables, np.full(len(kept), view), kept).T
        assert found.all()
        assert np.expm1(2 * count).round().tolist() == [table.COUNTS[counts[key] >= table.COUNTS][-1] for key in kept]
        assert is_new.tolist() == [last[key] >= seen[-((len(seen) + 3) // 4)] for key in kept]


def test_vector_as_redis_holds_it_tells_hundreds_of_items_from_thousands_of_others():
    manifest = manifest_of(counter_cells=856)
    rows = [{"user": "1", "timestamp": START + n, "surface": "query", "item_id": f"item{n}"} for n in range(20_500)]
    (vector,) = BatchEncoder(random_model(manifest)).encode(timelines_of(rows[:500])).astype(np.float16)
    tables = summary.parts(vector[None, manifest.size.output_width :].astype(np.float32), manifest.size).tables
    keys = identities(tokenize(timelines_of(rows).events, manifest).keys)
    found = table.read(tables, np.zeros(len(keys), int), keys)[:, 0]
    assert found[:500].mean() > 0.95
    assert found[500:].mean() < 0.008
    assert np.abs(tables).max() < 2


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_recent_counters_are_those_of_the_events_in_reach_with_the_clicks_that_had_come(seed):
    manifest = manifest_of(Variant(recent_tokens=15))
    timelines = timelines_of([row | {"request_id": None} for row in made_up_rows(seed, [40, 3])])
    statistics, sizes = statistics_of(timelines, manifest), timelines.tokens(manifest.surfaces)
    rows = np.flatnonzero(sizes == 2)
    served, tokens = Views.of_requests(timelines, manifest, rows).tokens()
    recent = features.Recent(statistics, tokens, 15)

    for view, row in enumerate(rows[served]):
        now, key = timelines.times[row], statistics.keys.values[entries_of(statistics, row)[3]]  # its brand
        earlier = np.flatnonzero((timelines.owner == timelines.owner[row]) & (timelines.times < now))
        in_reach = earlier[np.cumsum(sizes[earlier][::-1])[::-1] - sizes[earlier] < 15]
        same = np.array([e for e in in_reach if key in statistics.keys.values[entries_of(statistics, e)]], int)
        is_ad, clicked = sizes[same] == 2, timelines.click_times[same] < now
        counts = [
            is_ad.sum(),
            clicked.sum(),
            (~is_ad).sum(),
            (clicked - statistics.click_rates(statistics.item_rows[same]))[is_ad].sum(),
        ]
        engaged = timelines.times[same[clicked | ~is_ad]]
        age = np.log1p((now - engaged.max()) / features.MINUTE) / 10 if len(engaged) else features.NEVER_ENGAGED
        expected = [*totals.scaled(np.array([counts]), statistics)[0], age - features.NEVER_ENGAGED]
        assert recent.of_keys(np.array([view]), np.array([key]))[0] == pytest.approx(expected, abs=1e-6)


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_slopes_at_any_cutoff_are_the_ridge_regression_of_the_surprises_so_far(seed):
    manifest, timelines = manifest_of(), made_up_timelines(seed, [40, 1, 15])
    statistics, cutoffs = statistics_of(timelines, manifest), timelines.times + 1
    served, tokens = Views(timelines, manifest, timelines.owner, cutoffs).tokens()
    cached = summary.parts(summary.write(statistics, tokens, manifest.size), manifest.size).slopes
    fits = np.c_[cached, features.Recent(statistics, tokens, manifest.max_tokens).slopes()[1]]
    is_ad, rate = timelines.tokens(manifest.surfaces) == 2, statistics.population.mean_click_rate

    for fit, row in list(zip(fits, served, strict=True))[::4]:
        seen = is_ad & (timelines.owner == timelines.owner[row]) & (timelines.times < cutoffs[row])
        if not seen.any():
            assert not fit.any()
            continue
        rows = statistics.item_rows[seen]
        surprises = (timelines.click_times[seen] < cutoffs[row]) - statistics.click_rates(rows)
        traits, factors = statistics.traits(rows), statistics.factors(rows)
        centred, variance = traits - traits.mean(0), rate * (1 - rate)
        of_traits = surprises @ centred / (variance * (centred**2).sum(0) + 1)
        of_factors = surprises @ (factors - factors.mean(0)) / np.sqrt(variance * len(rows) + 2.5)
        assert fit == pytest.approx([*traits.mean(0), *of_traits, *of_factors], abs=1e-4)


def test_vector_of_a_user_who_goes_against_the_crowd_expects_clicks_on_what_others_ignore():
    def ads(user, likes):
        shown = [{"user": user, "timestamp": START + n, "surface": "feed", "item_id": f"item{n}"} for n in range(20)]
        return [ad | {"clicked_at": ad["timestamp"] if n % 2 == likes else None} for n, ad in enumerate(shown)]

    manifest, crowd = manifest_of(), timelines_of([ad for user in range(9) for ad in ads(str(user), user < 8)])
    statistics = statistics_of(crowd, manifest)
    served, tokens = Views(crowd, manifest, np.array([0, 8]), np.full(2, START + 100)).tokens()
    fits = summary.parts(summary.write(statistics, tokens, manifest.size), manifest.size).slopes[np.argsort(served)]
    rows = statistics.item_rows[[0, 1, 0, 1]]  # ignored by most, and clicked by most
    by_click_rate = slopes.predict(fits, np.array([0, 0, 1, 1]), statistics.traits(rows))[:, 2]
    assert np.sign(by_click_rate).tolist() == [-1, 1, 1, -1]
    assert by_click_rate[2] > 3 * by_click_rate[1]


def test_item_that_training_shows_as_new_takes_its_own_words_with_it_and_leaves_those_that_it_shares():
    manifest, timelines = manifest_of(), made_up_timelines(0, [40] * 40)
    statistics, is_new = statistics_of(timelines, manifest), np.arange(len(timelines.events)) % 2 == 0
    hidden = statistics.as_if_new(is_new)
    assert hidden.counts(hidden.item_rows).any(1).tolist() == (~is_new).tolist()
    assert not hidden.factors(hidden.item_rows[is_new]).any()
    # The id, the text, the line, the brand, and the words of "kind1 thing7".
    new, old = (hidden.counts(hidden.key_rows[entries_of(hidden, row)]).any(1).tolist() for row in (0, 1))
    assert (new[:6], all(old)) == ([False, False, False, True, True, False], True)


def test_population_counts_everyone_and_each_fold_leaves_out_its_own_users(tmp_path):
    manifest, timelines = manifest_of(), made_up_timelines(0, [30] * 40)
    population = count_population([timelines.take(np.arange(25)), timelines.take(np.arange(25, 40))], manifest)
    item, fold = identities(tokenize(timelines.events, manifest).keys), folds_of(timelines.users)[timelines.owner]
    is_ad, engaged = timelines.tokens(manifest.surfaces) == 2, timelines.engagements(manifest.surfaces)
    (row,) = population.rows(item[:1])

    def counts(events):
        users = len(set(timelines.owner[events & engaged]))
        return [(events & is_ad).sum(), (events & is_ad & engaged).sum(), (events & ~is_ad).sum(), users]

    columns = [SHOWN, CLICKS, ORGANIC, USERS]
    assert population.counts[0, row, columns].tolist() == counts(item == item[0])
    others = np.array(counts((item == item[0]) & (fold != fold[0])))
    assert population.counts[fold[0], row, columns] == pytest.approx(others * FOLDS / (FOLDS - 1))

    population.write(tmp_path / "saved")
    saved = Population.read(tmp_path / "saved")
    assert np.array_equal(saved.factors, population.factors[:1])
    assert not saved.counts[0, saved.rows(np.array([12_345]))].any()


def test_training_knows_of_a_campaign_only_what_other_campaigns_showed_and_serving_knows_it_all():
    def campaign(number):
        """It has an item of its own, and one that runs in all campaigns, but is clicked only in the first."""
        ads = [{"user": str(user), "timestamp": START + number * DAY + user, "surface": "feed"} for user in range(40)]
        own = [ad | {"item_id": f"own{number}"} for ad in ads]
        return own + [ad | {"item_id": "always", "clicked_at": None if number else ad["timestamp"]} for ad in ads]

    manifest, timelines = manifest_of(), timelines_of([ad for number in range(PERIODS) for ad in campaign(number)])
    population, keys = count_population([timelines], manifest), tokenize(timelines.events, manifest).keys
    served, trained = (population.statistics(keys, folds) for folds in (0, folds_of(timelines.users)[timelines.owner]))
    always, first = np.array(timelines.events["item_id"].to_pylist()) == "always", timelines.times < START + DAY

    assert (served.counts(served.item_rows[~always])[:, SHOWN] == 40).all()
    assert trained.counts(trained.item_rows[~always])[:, SHOWN].max() == 0
    assert population.turnover == 0.5
    counts = trained.counts(trained.item_rows)
    assert counts[always, SHOWN].mean() == pytest.approx(40 * PERIODS, rel=0.05)
    assert counts[always & first, CLICKS].max() == 0 < 35 < counts[always & ~first, CLICKS].mean()


def test_factors_bring_together_the_items_that_the_same_users_engage_with():
    rows = [row for row in made_up_rows(0, [60] * 60) if row["surface"] != "query"]
    manifest, timelines = manifest_of(factors=2), timelines_of(rows)
    statistics = statistics_of(timelines, manifest)
    factors = statistics.factors(statistics.item_rows)
    kind = np.array([int(item[4:]) % 3 for item in timelines.events["item_id"].to_pylist()])
    likeness, same = factors[:200] @ factors[:200].T, kind[:200, None] == kind[:200]
    assert likeness[same].min() > likeness[~same].max()


def test_item_that_only_one_user_engaged_with_has_no_statistics_in_that_users_fold():
    manifest, rows = manifest_of(), made_up_rows(0, [20] * 10)
    timelines = timelines_of([rows[0] | {"item_id": "own", "surface": "query", "clicked_at": None}, *rows[1:]])
    population, keys = count_population([timelines], manifest), tokenize(timelines.events, manifest).keys
    row = timelines.events["item_id"].to_pylist().index("own")
    served, trained = (population.statistics(keys, folds) for folds in (0, folds_of(timelines.users)[timelines.owner]))
    assert served.factors(served.item_rows[row]).any()
    assert served.counts(served.item_rows[row]).any()
    assert not trained.factors(trained.item_rows[row]).any()
    assert not trained.counts(trained.item_rows[row]).any()


def test_words_of_a_search_count_and_the_query_of_an_ads_request_does_not():
    said = {"user": "1", "timestamp": START, "query": "red shoes"}
    events = timelines_of([said | {"surface": "feed", "item_id": "7"}, said | {"surface": "query"}]).events
    keys = tokenize(events, manifest_of()).keys
    assert (keys.offsets.tolist(), kind_of(keys.values).tolist()) == ([0, 1, 3], [ITEM, WORD, WORD])


def test_population_keeps_no_trace_of_words_that_only_a_few_users_typed():
    searches = [("1", "diagnosis"), ("2", "diagnosis"), ("1", "shoes"), ("2", "shoes"), ("3", "shoes")]
    rows = [{"user": user, "timestamp": START, "surface": "query", "query": query} for user, query in searches]
    manifest, timelines = manifest_of(), timelines_of(rows)
    kept = np.isin(tokenize(timelines.events, manifest).keys.values, count_population([timelines], manifest).keys)
    assert kept.tolist() == [query == "shoes" for query in timelines.events["query"].to_pylist()]

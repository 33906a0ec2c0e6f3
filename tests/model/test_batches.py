import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_events import made_up_timelines, manifest_of

from longhist.model.training.batches import batches
from longhist.model.training.loop import ALL_TIME


@settings(max_examples=40)
@given(st.lists(st.integers(1, 120), min_size=1, max_size=6), st.integers(1, 200), st.integers(0, 99))
def test_every_event_is_learned_from_once_in_pieces_that_fit_the_encoder(lengths, budget, seed):
    manifest, timelines = manifest_of(max_tokens=40), made_up_timelines(seed, lengths)
    learned = []
    for batch in batches(lambda _: [timelines], manifest, ALL_TIME, budget, np.random.default_rng(seed)):
        sizes = batch.timelines.total(batch.timelines.tokens(manifest.surfaces))
        assert sizes.max() <= manifest.max_tokens
        assert sizes.sum() <= budget or len(sizes) == 1
        learned += batch.timelines.events.filter(batch.fresh).select(["user", "event_id"]).to_pylist()
    assert sorted(map(str, learned)) == sorted(map(str, timelines.events.select(["user", "event_id"]).to_pylist()))


def test_events_before_since_are_only_history_and_a_user_with_no_later_one_is_not_read():
    manifest, timelines = manifest_of(), made_up_timelines(0, [200, 3])
    since = timelines.times[150]
    (batch,) = batches(lambda _: [timelines], manifest, since, 8192, np.random.default_rng(0))
    assert batch.timelines.lengths.tolist() == [200]
    assert (batch.fresh == (timelines.times[:200] >= since)).all()

"""The cached vector must carry three events that lie under hundreds of others, out of the runtime encoder's reach."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from made_up_events import trained_on

from longhist.jobs.simulation import needles
from longhist.model.inference.prediction import Predictor
from longhist.model.inputs.history import EVENT_SCHEMA, NEVER, Timelines
from longhist.model.manifest import SIZES, Manifest, Variant
from longhist.model.training.recipe import RECIPES


def timelines_of_log(users, seed):
    log = needles.log(users, seed, views=100)
    log = log.append_column("user", log["puid"])
    log = log.append_column("clicked_at", pc.if_else(log["clicked"], log["timestamp"], None))
    events = pa.concat_tables([EVENT_SCHEMA.empty_table(), log], promote_options="permissive")
    return Timelines.from_events(events.select(EVENT_SCHEMA.names))


def test_vector_adds_most_of_what_three_old_purchases_are_worth(tmp_path):
    manifest = Manifest(
        surfaces=needles.SURFACES,
        target_surface="feed",
        lag=timedelta(2),
        size=SIZES["tiny"],
        variant=Variant(recent_tokens=20),
    )
    recipe = replace(RECIPES["tiny"], batch_tokens=1200)
    predictor = Predictor(trained_on(timelines_of_log(700, 0), manifest, recipe, tmp_path).model)

    others = timelines_of_log(600, 1)
    rows = np.flatnonzero(others.tokens(manifest.surfaces) == 2)
    clicked = others.click_times[rows] != NEVER

    def loss(chances):
        return -100 * np.log(np.where(clicked, chances, 1 - chances)).sum() / clicked.sum()

    without = min(loss(clicked.mean()), loss(predictor.predict(others, rows, history_tokens=0)))
    assert without - loss(predictor.predict(others, rows)) > 0.8 * needles.best_lift()
    assert without - loss(predictor.predict(others, rows, history_tokens=30)) < 0.1 * needles.best_lift()

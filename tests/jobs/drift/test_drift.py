from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from project import START, day

from longhist.jobs.config import Config, load_config
from longhist.jobs.drift.daily import Events
from longhist.jobs.drift.jumps import recent_jumps
from longhist.jobs.drift.profile import Profile
from longhist.model.inputs.history import EVENT_SCHEMA, Timelines

TRAINED_DAYS, DAYS = 20, 40


def steady_log(days=DAYS, each=300):
    """Every day, a fiftieth of the items are replaced by new ones: after 20 days the model has seen only 60%."""
    rng, count = np.random.default_rng(0), days * each
    number = np.repeat(np.arange(days), each)
    timestamp = (START + pd.to_timedelta(number + rng.random(count), "D")).floor("s")
    columns = {"user": "puid:" + pd.Series(rng.integers(80, size=count)).astype(str), "timestamp": timestamp}
    log = pd.DataFrame(columns).assign(day=number, surface="feed", text="shoes")
    items = (2 * number + rng.integers(100, size=count)).astype(str)
    return log.assign(item_id=items, clicked_at=log.timestamp.where(rng.random(count) < 0.2))


def pinned(log):
    def timelines(rows):
        columns = [
            pa.array(rows[f.name], f.type) if f.name in rows else pa.nulls(len(rows), f.type) for f in EVENT_SCHEMA
        ]
        return Timelines.from_events(pa.table(columns, schema=EVENT_SCHEMA))

    return SimpleNamespace(rows=len(log), scan=lambda _: [timelines(log)])


def jumps(change, days_later=10, trained_days=TRAINED_DAYS):
    config, log, now = (
        Config(surfaces={"feed": "ads"}, warehouse="/none"),
        steady_log(),
        START + timedelta(DAYS + days_later),
    )
    profile = Profile.of(config, pinned(log), START + timedelta(trained_days))
    days = Events.sample(pinned(change(log)), before=now).days(profile.items)
    return {jump.measure for jump in recent_jumps(profile, days, (now - config.model.lag).date())}


def on_days(first, last, **changes):
    def change(log):
        chosen = log.day.between(first, last)
        return log.assign(**{name: log[name].mask(chosen, new(log)) for name, new in changes.items()})

    return change


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda log: log, set()),
        (on_days(0, DAYS, item_id=lambda log: "sku-" + log.item_id), {"unseen_items"}),
        (on_days(25, DAYS, text=lambda log: None), {"null_text"}),
        (on_days(38, 38, item_id=lambda log: "0"), {"top_item"}),  # an id that training has seen
        (on_days(30, 30, item_id=lambda log: "0"), set()),
        (on_days(39, 39, clicked_at=lambda log: None), {"click_rate"}),
        (on_days(39, 39, clicked_at=lambda log: log.timestamp), {"click_rate"}),
        (lambda log: log[log.day != 38], {"volume"}),
        (lambda log: pd.concat([log, *[log[log.day == 39]] * 2]), {"volume"}),
        (lambda log: pd.concat([log, *[log[log.day >= 30]] * 2]), set()),
        (lambda log: pd.concat([log, *[log[log.day == 39].assign(user="puid:bot")] * 9]), set()),
    ],
    ids=[
        *(
            "slow drift",
            "all ids prefixed",
            "lasting nulls",
            "ids all 0",
            "a bad day long ago",
            "no clicks",
            "all clicked",
        ),
        *("a missing day", "a flood", "lasting growth", "a bot"),
    ],
)
def test_only_a_jump_that_is_recent_or_lasts_is_reported(change, expected):
    assert jumps(change) == expected


def test_logs_that_ended_long_before_the_training_did_show_no_jump():
    assert jumps(lambda log: log, days_later=100, trained_days=DAYS + 90) == set()


def test_events_and_clicks_that_may_still_come_are_not_missed():
    def still_arriving(log):
        return on_days(38, 39, clicked_at=lambda log: None)(log)[:-200]

    assert jumps(still_arriving, days_later=0) == set()


def test_backfill_under_a_new_mapping_says_what_it_does_to_the_model_and_status_turns_red(project):
    log = steady_log(days=8, each=150)
    log.assign(puid=log.user.str[5:])[["timestamp", "puid", "surface", "item_id"]].to_csv(
        project.put("1.csv", ""), index=False
    )
    source = '[sources.log]\npath = "logs"\noverdue_after = "3650d"\n'
    project.configure(source)
    project.load()
    version, warehouse = project.serve(), project.warehouse
    profile = Profile.of(load_config(project.file), warehouse.timelines.pin(), START + timedelta(6))
    profile.write(warehouse.models.folder(version))
    assert project.run("status")["failures"] == []

    source += "columns = { item_id = \"concat('sku-', item_id)\" }"
    project.configure(source)
    backfill = ["backfill", "--from", day(0)[:10], "--to", day(8)[:10]]
    for options in (["--dry-run"], []):
        (warning,) = project.run(*backfill, *options)["warnings"]
        assert f"{version} was trained under another mapping" in warning
        assert "columns.item_id was unset and is now concat('sku-', item_id)" in warning
    assert "unseen_items on feed was 100.0% on 2026-01-08" in project.fail("status")
    project.configure(source, more='[status]\nignore_jumps = ["unseen_items"]')
    assert project.run("status")["failures"] == []

import hashlib
import json
import tomllib
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from longhist.jobs.cli import main
from longhist.jobs.errors import UsageError
from longhist.jobs.simulation import job, simulate
from longhist.jobs.simulation.inventory import TOPICS

END = datetime(2026, 3, 1, 9, 30, tzinfo=UTC)
SMALL = {"users": 30, "days": 6, "mean_events": 60, "end": END}
TOPIC_OF = {word: topic for topic, words in TOPICS.items() for word in words.split()}


def read(folder, log):
    files = sorted((folder / "logs" / log).iterdir())
    rows = pd.concat([pd.read_csv(file, dtype={"puid": str}).assign(day=file.stem) for file in files])
    return rows.assign(timestamp=pd.to_datetime(rows.timestamp)).reset_index(drop=True)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    made = simulate(tmp_path_factory.mktemp("logs"), users=1500, days=30, mean_events=240, end=END)
    return made, read(made.folder, "events"), read(made.folder, "clicks")


@pytest.fixture(scope="module")
def events(logs):
    _, rows, clicks = logs
    events = rows.drop_duplicates("event_id").sort_values("timestamp")
    return events.assign(
        clicked=events.event_id.isin(clicks.impression_id), topic=events.text.str.split().str[1].map(TOPIC_OF)
    )


def test_surfaces_come_in_the_papers_mix(events):
    mix = {"query": 0.40, "organic_click": 0.30, "search_ads": 0.14, "network_ads": 0.13, "product_gallery": 0.03}
    assert events.surface.value_counts(normalize=True).to_dict() == pytest.approx(mix, abs=0.005)


def test_history_lengths_are_skewed_and_accounts_have_the_longer(tmp_path):
    simulate(tmp_path, users=10_000, days=20, mean_events=120, end=END, file_format="parquet")
    events = pd.read_parquet(tmp_path / "logs/events", columns=["puid", "uniq_id"])
    lengths = events.groupby([events.puid.notna(), "uniq_id"]).size()
    assert lengths[True].sum() / 6000 == pytest.approx(120, rel=0.06)
    assert lengths[False].sum() / 4000 == pytest.approx(55, rel=0.06)
    assert lengths[True].median() < 0.75 * lengths[True].mean()


def test_lower_positions_are_clicked_less(events):
    assert events[events.surface == "search_ads"].groupby("position").clicked.mean().is_monotonic_decreasing


def test_old_queries_and_recent_ones_each_tell_something_about_clicks(events):
    queries, ads = events[events.surface == "query"], events[events.surface == "network_ads"]
    middle = events.timestamp.quantile(0.5)
    ads = ads[ads.timestamp > middle + pd.Timedelta(days=4)]
    old = pd.MultiIndex.from_frame(queries[queries.timestamp < middle][["uniq_id", "topic"]])
    asked = queries[["timestamp", "uniq_id", "topic"]].assign(recent=1)
    ads = pd.merge_asof(ads, asked, on="timestamp", by=["uniq_id", "topic"], tolerance=pd.Timedelta(days=1))
    is_old = pd.MultiIndex.from_frame(ads[["uniq_id", "topic"]]).isin(old)
    groups = ads.groupby([is_old, ads.recent.notna()]).clicked
    rate, error = groups.mean(), groups.sem()
    for only_one in ((True, False), (False, True)):
        assert rate[only_one] - rate[False, False] > 3 * np.hypot(error[only_one], error[False, False])


def test_rows_repeat_come_late_and_stay_within_the_range(logs):
    made, rows, clicks = logs
    assert (len(rows), len(clicks)) == (made.event_rows, made.click_rows)
    for log in (rows, clicks):
        assert 0.005 < log.drop(columns="day").duplicated().mean() < 0.02
        late = (pd.to_datetime(log.day, utc=True) - log.timestamp.dt.floor("D")).dt.days
        assert 0.005 < (late > 0).mean() < 0.03
        assert late.min() == 0
        assert log.timestamp.between(made.start, END, inclusive="left").all()


def test_clicks_follow_their_ads_within_seconds_or_hours(logs, events):
    pairs = logs[2].merge(events, left_on="impression_id", right_on="event_id", suffixes=("", "_shown"))
    wait = (pairs.timestamp - pairs.timestamp_shown).dt.total_seconds()
    assert (pairs.uniq_id == pairs.uniq_id_shown).all()
    assert set(pairs.surface) == {"search_ads", "network_ads", "product_gallery"}
    assert 0 < wait.min() < wait.median() < 60 < 3600 < wait.quantile(0.99)


def test_seed_decides_the_rows_and_the_end_only_shifts_them(tmp_path):
    def rows(name, **changes):
        made = simulate(tmp_path / name, **SMALL | changes)
        found = read(made.folder, "events").drop(columns="day")
        return found.assign(timestamp=found.timestamp - made.start).sort_values("event_id", ignore_index=True)

    first = rows("first")
    assert first.equals(rows("shifted", end=datetime(2026, 7, 7, 23, 59, 1, tzinfo=UTC)))
    assert not first.equals(rows("other", seed=1))


def test_behaviour_is_as_it_was_when_the_quality_figures_were_measured(tmp_path):
    simulate(tmp_path, **SMALL)
    content = b"".join(file.read_bytes() for file in sorted(tmp_path.glob("logs/*/*")))
    assert hashlib.sha256(content).hexdigest()[:16] == "745994b5c68c8662"


def test_groups_of_users_share_each_days_file_and_no_id(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "USERS_AT_ONCE", 7)
    made = simulate(tmp_path, **SMALL)
    rows = read(tmp_path, "events").drop(columns="day")
    assert len(rows) == made.event_rows
    assert rows.drop_duplicates().event_id.is_unique
    assert set((rows.uniq_id.str[1:].astype(int) - 1) // 7) == set(range(5))


@pytest.mark.parametrize(
    ("file_format", "reader"),
    [("csv.gz", pd.read_csv), ("jsonl", partial(pd.read_json, lines=True)), ("parquet", pd.read_parquet)],
)
def test_every_format_holds_the_same_rows(tmp_path, file_format, reader):
    simulate(tmp_path / "csv", **SMALL)
    made = simulate(tmp_path / "other", **SMALL, file_format=file_format)
    for log, source in tomllib.loads(made.config)["sources"].items():
        found = pd.concat(map(reader, sorted(made.folder.glob(source["path"]))))
        expected = read(tmp_path / "csv", log).drop(columns="day")
        assert list(found) == list(expected)
        assert pd.to_datetime(found.timestamp).tolist() == expected.timestamp.tolist()
        for name in set(found) - {"timestamp", "puid"}:
            assert found[name].dropna().tolist() == expected[name].dropna().tolist()


def test_command_needs_no_config_and_overwrites_nothing(tmp_path):
    (tmp_path / "longhist.toml").write_text("# mine")
    arguments = ["simulate", str(tmp_path), "--users", "3", "--days", "2", "--json"]
    result = CliRunner().invoke(main, arguments)
    assert json.loads(result.stdout)["event_rows"] > 0
    assert "[sources.events]" in result.stderr
    assert (tmp_path / "longhist.toml").read_text() == "# mine"
    again = CliRunner().invoke(main, arguments)
    assert (again.exit_code, "already holds files" in again.stderr) == (2, True)


@pytest.mark.parametrize(
    "wrong", [{"users": 0}, {"mean_events": float("nan")}, {"days": 10**6}, {"file_format": "xml"}]
)
def test_impossible_request_writes_nothing(tmp_path, wrong):
    with pytest.raises(UsageError):
        simulate(tmp_path, **SMALL | wrong)
    assert not list(tmp_path.iterdir())

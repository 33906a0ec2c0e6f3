"""A refresh reads only who may be due, and ends as one that reads everyone."""

import shutil
import zlib
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from project import Project, crowd, day, event

from longhist.jobs.refresh import clicks
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.jobs.warehouse.vectors import HEADER_SCHEMA, current

USERS = [f"puid:u{number}" for number in range(40)]


@pytest.fixture
def read(monkeypatch):
    """The users whose timelines have been resolved."""
    users, resolve = set(), PinnedTimelines.resolve

    def noting(pinned, copies, *columns):
        users.update(copies["user"].to_pylist())
        return resolve(pinned, copies, *columns)

    monkeypatch.setattr(PinnedTimelines, "resolve", noting)
    return users


@pytest.fixture
def served(project):
    project.log("1.csv", crowd(len(USERS), days=2))
    project.load()
    project.version = project.serve("--cutoff", day(2))
    return project


def by_shards(project, *arguments):
    planned = project.run("plan", *arguments)
    return planned, [project.run("encode", "--plan", planned["plan"], "--shard", each) for each in planned["shards"]]


def standing(project, version):
    warehouse = project.warehouse
    chunks = scan((warehouse.vectors.files(version, 2**62), HEADER_SCHEMA))
    rows = pa.concat_tables(current(rows, warehouse.erasures.load()) for (rows,) in chunks)
    return {row["user"]: row for row in rows.drop_columns(["written_at", "state"]).to_pylist()}


@pytest.mark.parametrize("counted_rows", [10**9, 0])
def test_daily_plan_and_shards_read_only_who_is_due(served, read, monkeypatch, counted_rows):
    monkeypatch.setattr("longhist.jobs.refresh.plan.COUNTED_ROWS", counted_rows)
    served.configure(more="[encode]\nshards = 16")
    served.log("2.csv", [event("u1", 3, clicked=1), event("u2", 3), event("u3", 5, clicked=1), event("new", 3)])
    served.load()
    for cutoff, due in [(4, {"puid:u1", "puid:new"}), (6, {"puid:u3"}), (7, set())]:
        read.clear()
        planned, reports = by_shards(served, "--cutoff", day(cutoff))
        assert read == due
        assert [report["encoded"] for report in reports] == [1] * len(due)
        assert planned["due"] == (len(due) if counted_rows or not due else None)
    served.run("publish")
    assert [served.store.get(user).cutoff.isoformat() for user in USERS[:4]] == [day(7), day(7), day(2), day(7)]


def test_promote_trusts_shards_only_once_all_have_finished(served, read):
    served.configure(more="[encode]\nshards = 2")
    for unfinished in (True, False):
        version = served.new_model()
        planned = served.run("plan", "--full", "--model", version, "--cutoff", day(2))
        shards = planned["shards"][unfinished:]
        done = sum(served.run("encode", "--plan", planned["plan"], "--shard", each)["encoded"] for each in shards)
        served.run("export", version)
        read.clear()
        report = served.run("promote", version, "--force", "--cutoff", day(2))
        assert (report["encoded"], report["written"]) == (len(USERS) - done, len(USERS))
        assert len(read) == (len(USERS) if unfinished else 0)


def test_version_whose_vectors_upkeep_has_dropped_is_encoded_again(served):
    served.configure(more='[storage]\nvacuum_after = "0s"')
    served.serve("--cutoff", day(2))
    served.run("retire", served.version)
    served.run("upkeep")
    assert served.run("promote", served.version, "--force", "--cutoff", day(2))["encoded"] == len(USERS)


def test_vector_that_was_written_before_an_earlier_erasure_could_be_read_is_cleared(served):
    served.log("2.csv", [event("u0", 2.5, clicked=1)])
    served.run("refresh", "--cutoff", day(4))
    served.warehouse.erasures.add([USERS[0]], datetime.fromisoformat(day(3)))
    served.run("refresh", "--cutoff", day(5))
    assert served.store.get(USERS[0]) is None


def test_new_user_in_the_slot_of_another_is_found(served):
    known, new = "olbfmjqn", "fomlonrv"
    assert zlib.crc32(f"puid:{known}".encode()) == zlib.crc32(f"puid:{new}".encode())
    served.log("2.csv", [event(known, 3), event(new, 5)])
    assert [served.run("refresh", "--cutoff", day(cutoff))["encoded"] for cutoff in (4, 6)] == [1, 1]


def days_of_disorder(rng, today):
    """Browsing, clicks of both kinds with skewed clocks, late rows and rows inside the lag."""
    rows = []
    for number in range(12):
        user, when, name = f"u{rng.integers(60)}", today + rng.choice([-3, -0.01, 0, 0, 0, 1.5]), f"{today}-{number}"
        rows.append(event(user, when + rng.choice([0.02, 0.5]), event_id=name, clicked=int(rng.random() < 0.15)))
        if rng.random() < 0.3:
            rows.append({"timestamp": day(when + rng.choice([-0.01, 0.7, 2.2])), "puid": user, "impression_id": name})
    return rows


def assert_as_if_it_read_everyone(served, tmp_path, seed, days):
    rng = np.random.default_rng(seed)
    for today in range(2, 2 + days):
        settings = {"redis": 'active_within = "4d"' * (today > 4)}
        served.configure(**settings)
        served.log(f"{today}.csv", days_of_disorder(rng, today))
        served.load()
        if today % 2:
            for user in rng.choice(USERS, 10):
                served.store.notify_click(str(user))
            served.run("refresh", "--clicks", "--cutoff", day(today + 0.3))
        if today % 4 == 0:
            served.run(
                "backfill",
                "--from",
                day(-9)[:10],
                "--to",
                day(99)[:10],
                "--retract",
                f"{today - 1}.csv",
                "--no-refresh",
            )
            served.run("forget", rng.choice(USERS))
            served.run("upkeep")

        plain = Project(shutil.copytree(served.folder, tmp_path / str(today)), served.redis_url)
        plain.configure(top='name = "plain"', **settings)
        shutil.rmtree(plain.folder / "warehouse/vectors/_refreshed")
        screened, everyone = (each.run("encode", "--cutoff", day(today + 1)) for each in (served, plain))
        assert (screened["encoded"], screened["tokens"]) == (everyone["encoded"], everyone["tokens"])
        found, expected = standing(served, served.version), standing(plain, served.version)
        assert {user: row["fingerprint"] for user, row in found.items()} == {
            user: row["fingerprint"] for user, row in expected.items()
        }
        # It may leave waiting a user whose only new rows do not count, but never renews one whose history has changed.
        assert all(found[user]["cutoff"] <= row["cutoff"] for user, row in expected.items())


def test_refresh_ends_as_if_it_had_read_everyone(served, tmp_path):
    assert_as_if_it_read_everyone(served, tmp_path, seed=0, days=5)


@pytest.mark.slow
def test_refresh_ends_as_if_it_had_read_everyone_for_weeks(served, tmp_path):
    assert_as_if_it_read_everyone(served, tmp_path, seed=1, days=16)


def test_click_refresh_settles_as_it_goes_and_hands_a_backlog_to_shards(served, monkeypatch):
    served.log("2.csv", [event(user.removeprefix("puid:"), 3) for user in USERS])
    served.load()
    for user in USERS:
        served.store.notify_click(user)
    monkeypatch.setattr(clicks, "FIRST_BATCH_USERS", 4)
    monkeypatch.setattr(clicks, "RUN_SECONDS", 0)
    report = served.run("refresh", "--clicks")
    assert (report["encoded"], report["backlog"], served.run("status")["pending_clicks"]) == (4, 36, 36)
    fresh = [datetime.now(UTC) - found.cutoff < timedelta(days=3) for found in served.vectors(USERS).values()]
    assert fresh == [True] * 4 + [False] * 36

    assert [report["encoded"] for report in by_shards(served, "--clicks")[1]] == [36]
    monkeypatch.setattr(clicks, "RUN_SECONDS", 10**6)
    report = served.run("refresh", "--clicks")
    assert (report["encoded"], report["written"], report["backlog"]) == (0, 36, 0)
    assert served.run("status")["pending_clicks"] == 0
    assert {found.last_event_at.isoformat() for found in served.vectors(USERS).values()} == {day(3)}


def test_click_batch_is_cut_where_its_users_would_take_too_long(served, monkeypatch):
    served.log("2.csv", [event(user.removeprefix("puid:"), 3) for user in USERS[:7]])
    served.load()
    for user in USERS:
        served.store.notify_click(user)
    batches, encode = [], clicks.encode_listed
    monkeypatch.setattr(clicks, "encode_listed", lambda *given: batches.append(encode(*given)) or batches[-1])
    for name, value in {"FIRST_BATCH_USERS": 4, "BATCH_SECONDS": 0, "RUN_SECONDS": 10**6}.items():
        monkeypatch.setattr(clicks, name, value)
    assert served.run("refresh", "--clicks")["written"] == len(USERS)
    assert [batch.encoded for batch in batches if batch.encoded] == [4, 1, 1, 1]

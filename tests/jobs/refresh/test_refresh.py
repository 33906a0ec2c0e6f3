import socket
from datetime import UTC, datetime, timedelta

import pytest
from project import Project, assert_same_vectors, crowd, day, event

from longhist.featurestore import StoreError, VectorStore
from longhist.jobs.config import load_config
from longhist.jobs.refresh.cutoffs import Run
from longhist.jobs.refresh.encode import encode
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inputs.history import to_micros


def at(days):
    return datetime.fromisoformat(day(days))


def counts(report):
    return report["encoded"], report["unchanged"]


def test_logs_become_vectors_and_a_second_run_encodes_nobody(project):
    version = project.serve()
    project.log(
        "1.csv", [event("1", 1), event("1", 2, surface="query"), event("2", 3), event("late", 4), event("2", 4)]
    )
    first = project.run("refresh", "--cutoff", day(4))
    assert (*counts(first), first["tokens"], first["written"]) == (2, 0, 5, 2)
    found = project.store.get("puid:2")
    assert (found.model_version, found.cutoff, found.last_event_at, found.vector.shape) == (
        version,
        at(4),
        at(3),
        (128,),
    )
    assert project.store.get("puid:late") is None  # an event exactly at the cutoff is not before it
    assert counts(project.run("refresh", "--cutoff", day(4))) == (0, 2)
    assert counts(project.run("refresh", "--full", "--cutoff", day(4))) == (0, 2)
    assert project.run("inspect", "puid:2")["vectors"][0]["redis"]["vector"] == found.vector.tolist()


def test_default_cutoff_keeps_the_last_two_days_out(project):
    project.serve()
    now = datetime.now(UTC)
    project.log("1.csv", [event("1", 0) | {"timestamp": (now - timedelta(hours=ago)).isoformat()} for ago in (49, 47)])
    project.run("refresh")
    found = project.store.get("puid:1")
    assert found.last_event_at == now - timedelta(hours=49)
    assert timedelta(days=2) <= found.age < timedelta(days=2, minutes=10)


def test_skipped_user_keeps_the_vector_and_gets_a_new_cutoff_and_expiry(project):
    project.log("1.csv", [event("1", 1)])
    project.load()
    project.serve("--cutoff", day(2))
    before = project.store.get("puid:1")
    (key,) = (key for key in project.redis.keys("*") if project.redis.get(key).startswith(b"LH"))
    project.redis.expire(key, 60)
    assert counts(project.run("refresh", "--full", "--cutoff", day(9))) == (0, 1)
    after = project.store.get("puid:1")
    assert (after.cutoff, after.vector.tolist()) == (at(9), before.vector.tolist())
    assert project.redis.ttl(key) > 27 * 86_400


def test_daily_takes_new_users_aged_clicks_and_late_data_and_weekly_takes_the_rest(project):
    users = ["idle", "browsed", "clicked", "clicked apart", "click too fresh", "late"]
    project.log("1.csv", [event(user, 1, event_id="a") for user in users])
    project.load()
    project.serve("--cutoff", day(2))
    clicks = [
        {"timestamp": day(when), "puid": user, "impression_id": "a"}
        for user, when in zip(users[3:5], (3, 5), strict=True)
    ]
    project.log(
        "2.csv", [event("new", 3), event("browsed", 3), event("clicked", 3, clicked=1), event("late", 0.5), *clicks]
    )
    names = [f"puid:{user}" for user in [*users, "new"]]
    before = project.vectors(names)

    daily = project.run("refresh", "--cutoff", day(4))
    after = project.vectors(names)
    changed = {user for user in names if before[user] is None or (before[user].vector != after[user].vector).any()}
    assert changed == {"puid:new", "puid:clicked", "puid:clicked apart", "puid:late"}
    assert (*counts(daily), daily["waiting"], after["puid:browsed"].cutoff) == (4, 2, 1, at(2))
    assert after["puid:clicked apart"].last_event_at == at(1)
    assert counts(project.run("refresh", "--full", "--cutoff", day(4))) == (1, 6)
    assert counts(project.run("refresh", "--cutoff", day(6))) == (1, 6)


def test_change_beyond_the_encoders_reach_encodes_nobody(project):
    project.log("1.csv", [event("1", 1 + number / 5000) for number in range(4096)])
    project.load()
    project.serve()
    project.log("2.csv", [event("1", 0.5)])
    assert counts(project.run("refresh", "--full")) == (0, 1)


def test_older_cutoff_never_replaces_a_newer_one(project):
    project.log("1.csv", [event("1", 1), event("1", 3)])
    project.load()
    project.serve("--cutoff", day(4))
    newer = project.vectors(["puid:1"])
    project.run("refresh", "--full", "--cutoff", day(2))
    assert_same_vectors(project.vectors(["puid:1"]), newer)


def test_shard_that_stalls_and_finishes_last_loses_to_a_run_on_newer_timelines(project, monkeypatch):
    project.log("1.csv", [event("1", 1)])
    project.load()
    project.serve("--cutoff", day(4))
    project.log("2.csv", [event("1", 3)])
    project.load()
    stalled = project.run("plan", "--cutoff", day(4))
    project.log("3.csv", [event("1", 3.5)])
    encode_batch = BatchEncoder.encode_each

    def stall(*arguments):
        monkeypatch.undo()
        assert project.run("refresh", "--cutoff", day(4))["encoded"] == 1
        return encode_batch(*arguments)

    monkeypatch.setattr(BatchEncoder, "encode_each", stall)
    assert project.run("encode", "--plan", stalled["plan"])["encoded"] == 1
    for _ in range(2):
        project.run("publish")
        assert project.store.get("puid:1").last_event_at == at(3.5)
        project.redis.flushall()


@pytest.mark.parametrize("command", ["encode", "plan"])
def test_cutoff_before_that_of_the_stored_vectors_is_refused(project, command):
    project.log("1.csv", [event("1", 1), event("1", 3)])
    project.load()
    project.serve("--cutoff", day(4))
    assert f"a cutoff of {day(4)} or later" in project.fail(command, "--full", "--cutoff", day(2), exit_code=2)
    project.run(command, "--cutoff", day(4))


@pytest.mark.parametrize("command", ["refresh", "encode", "plan"])
def test_cutoff_inside_the_lag_exits_2_before_anything_is_written(project, command):
    project.serve()
    project.log("1.csv", [event("1", 1)])
    files = sorted(project.folder.rglob("*"))
    assert "inside the lag" in project.fail(command, "--cutoff", datetime.now(UTC) - timedelta(hours=47), exit_code=2)
    assert sorted(project.folder.rglob("*")) == files


def test_worker_whose_clock_is_a_day_fast_is_refused_and_leaves_no_trace(project):
    version = project.serve()
    project.log("1.csv", [event("1", 1)])
    project.load()
    run = Run(
        {version: to_micros(datetime.now(UTC) - timedelta(days=1))}, project.warehouse.timelines.pin().version, True
    )
    assert encode(load_config(project.file), project.warehouse, run).encoded == 1
    assert project.run("publish", exit_code=1)["refused"] == 1
    assert project.store.get("puid:1") is None
    assert project.run("refresh")["encoded"] == 1
    assert project.store.get("puid:1").age >= timedelta(days=2)


def test_emptied_redis_raises_until_publish_rebuilds_it_with_no_encoding(project):
    project.log("1.csv", crowd(30))
    project.load()
    version = project.serve("--cutoff", day(6))
    project.run("refresh", "--full", "--cutoff", day(7))
    project.run("forget", "puid:u0")
    users = [f"puid:u{number}" for number in range(30)]
    before = project.vectors(users)
    for rebuild in (["publish"], ["refresh", "--cutoff", day(7)], ["refresh", "--clicks"]):
        project.redis.flushall()
        with pytest.raises(StoreError):
            project.store.get("puid:u1", model_version=version)
        report = project.run(*rebuild)
        assert (report["written"], report.get("encoded", 0)) == (29, 0)
        assert_same_vectors(project.vectors(users), before)


def test_another_warehouses_keys_are_refused_unless_the_name_differs(project, tmp_path):
    project.serve()
    other = Project(tmp_path / "other", project.redis_url)
    version = other.new_model()
    assert "another warehouse" in other.fail("promote", version, "--force")
    other.configure(top='name = "staging"')
    other.run("promote", version, "--force")
    assert (
        VectorStore.from_url(project.redis_url, name="staging").live_version()
        == version
        != project.store.live_version()
    )


def test_unreachable_redis_gives_one_message_and_loses_nothing(project):
    project.serve()
    project.log("1.csv", [event("1", 1)])
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = Project(project.folder, f"redis://writer:hunter2@127.0.0.1:{unused.getsockname()[1]}")
        errors = down.fail("refresh")
    assert "127.0.0.1" in errors.splitlines()[-1]
    assert "hunter2" not in errors
    project.configure()
    report = project.run("refresh")
    assert (report["encoded"], report["written"]) == (0, 1)


def test_refresh_with_no_promoted_model_says_what_to_run(project):
    project.log("1.csv", [event("1", 1)])
    assert "`longhist train`" in project.fail("refresh")
    version = project.new_model()
    assert f"`longhist promote {version}`" in project.fail("refresh")
    assert "--force" in project.fail("promote", version)


@pytest.mark.parametrize("planned", [False, True])
def test_eight_shards_and_one_give_the_same_vectors_in_even_shares(project, planned):
    project.log("1.csv", crowd(150, lambda rng: 1 + int(rng.lognormal(3, 1))))
    project.load()
    version, users = project.new_model(), [f"puid:u{number}" for number in range(150)]
    project.configure(more="[encode]\nshards = 8")
    pins = ["--model", version, "--cutoff", day(4)]
    pins = ["--plan", project.run("plan", *pins)["plan"]] if planned else pins
    tokens = [project.run("encode", *pins, "--shard", f"{shard}/8")["tokens"] for shard in range(8)]
    assert max(tokens) <= 1.1 * min(tokens)
    assert project.run("promote", version, "--force", "--cutoff", day(4))["encoded"] == 0
    assert project.run("plan", "--full", "--cutoff", day(4))["shards"] == []
    sharded = project.vectors(users)

    project.redis.flushall()
    (project.folder / "warehouse/vectors").rename(project.folder / "sharded")
    assert project.run("refresh", "--cutoff", day(4))["tokens"] == sum(tokens)
    assert_same_vectors(project.vectors(users), sharded)


def test_workers_of_a_large_machine_give_each_user_their_own_vector(project, monkeypatch):
    project.log("1.csv", crowd(60))
    project.load()
    project.serve("--cutoff", day(4))
    users = [f"puid:u{number}" for number in range(60)]
    expected = project.vectors(users)
    project.redis.flushall()
    (project.folder / "warehouse/vectors").rename(project.folder / "without workers")

    monkeypatch.setattr("longhist.jobs.refresh.encode.cpu_count", lambda: 16)
    monkeypatch.setattr("longhist.jobs.refresh.encode.USERS_AT_ONCE", 7)
    monkeypatch.setattr("longhist.jobs.warehouse.parquet.CHUNK_BYTES", 1)
    monkeypatch.setattr("longhist.model.workers.CPU_WORKERS", 3)
    assert project.run("refresh", "--cutoff", day(4))["encoded"] > 50
    assert_same_vectors(project.vectors(users), expected)


def test_click_refresh_handles_only_those_who_clicked_and_empties_the_queue(project):
    project.log("1.csv", [event(user, when) for user in "12" for when in (1, 3)])
    project.load()
    project.serve("--cutoff", day(2))
    project.log("unread.csv", [event("1", 3.5)])
    for user in ("puid:1", "puid:1", "puid:unknown"):
        project.store.notify_click(user)
    assert project.run("status")["pending_clicks"] == 2
    report = project.run("refresh", "--clicks")
    assert (report["encoded"], report["written"]) == (1, 1)
    assert [found.last_event_at for found in project.vectors(["puid:1", "puid:2"]).values()] == [at(3), at(1)]
    assert project.run("status")["pending_clicks"] == 0


def test_many_click_refreshes_do_not_pile_up_files(project, monkeypatch):
    monkeypatch.setattr("longhist.jobs.warehouse.compaction.MAX_OVERLAP", 3)
    project.log("1.csv", crowd(3))
    project.load()
    version = project.serve()
    before = project.store.get("puid:u1").vector
    for _ in range(6):
        project.store.notify_click("puid:u1")
        project.run("refresh", "--clicks")
    assert len(project.warehouse.vectors.table.snapshot().of(version)) <= 3
    project.redis.flushall()
    assert project.run("publish")["written"] == 3
    assert (project.store.get("puid:u1").vector == before).all()


def test_idle_users_leave_redis_only_where_active_within_is_set(project):
    project.log("1.csv", [event("idle", 1), event("active", 1), event("active", 39)])
    project.load()
    project.serve("--cutoff", day(40))
    assert project.store.get("puid:idle") is not None
    project.configure(redis='active_within = "30d"')
    project.run("refresh", "--full", "--cutoff", day(41))
    assert [found is None for found in project.vectors(["puid:idle", "puid:active"]).values()] == [True, False]

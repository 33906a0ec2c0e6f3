"""Redis and the warehouse can each go back in time, and the warehouse can be copied. None of it may pass for health."""

import shutil
from datetime import UTC, datetime

import pytest
from processes import eventually
from project import Project, crowd, day, event
from redis_servers import Server

from longhist.featurestore import StoreWriter, VersionUnavailableError, digest
from longhist.jobs.local.servers import free_port


@pytest.fixture(scope="module")
def original(tmp_path_factory, redis_server, spark):
    """Six users' logs, merged, and two model versions that have not been promoted."""
    project = Project(tmp_path_factory.mktemp("original"), redis_server)
    project.configure(model='lag = "0s"')
    project.log("1.csv", crowd(6))
    project.load()
    return project.folder, project.new_model(), project.new_model()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    yield server
    server.kill()


@pytest.fixture
def served(original, tmp_path, server):
    folder, first, second = original
    project = Project(shutil.copytree(folder, tmp_path / "project"), server.url)
    project.run("promote", first, "--force", "--cutoff", day(3))
    return project, first, second


def back_up(project):
    """Returns a function that restores the backup."""
    warehouse, backup = project.folder / "warehouse", project.folder / "backup"
    shutil.copytree(warehouse, backup)

    def restore():
        shutil.rmtree(warehouse)
        shutil.copytree(backup, warehouse)

    return restore


def assert_refused(project, cause, *commands):
    for command in ("status", "publish", "audit", *commands):
        message = project.fail(*command.split())
        assert cause in message, command
        assert "`longhist recover`" in message, command


def test_restore_from_before_a_promote_is_refused_until_it_is_recovered(served):
    project, first, second = served
    restore = back_up(project)
    project.run("promote", second, "--force")
    restore()
    assert_refused(project, "rollout", f"promote {second} --force", "refresh --clicks")
    assert project.store.live_version() == second

    report = project.run("recover")
    assert (report["rebuilt"], report["live"], report["written"]) == (True, first, 6)
    assert project.store.get("puid:u1").model_version == first
    assert not project.redis.keys(f"*{second}*")
    project.run("status")
    assert project.run("recover")["rebuilt"] is False


def test_restore_is_noticed_in_keys_that_have_no_origin(served):
    project, _, second = served
    restore = back_up(project)
    project.run("promote", second, "--force")
    project.redis.delete("longhist:{warehouse}:origin")
    restore()
    assert_refused(project, "rollout")


def test_user_forgotten_after_the_backup_stays_forgotten(served, monkeypatch):
    project, _, _ = served
    restore = back_up(project)
    project.run("forget", "puid:u1", "puid:seen-later")
    restore()
    assert "erasures" in project.fail("refresh", "--full")
    assert project.warehouse.vectors.staged() == []
    # With no lag, this encodes the forgotten user at a cutoff that is later than their tombstone.
    Project(project.folder, f"redis://127.0.0.1:{free_port()}").run("encode", "--full")
    project.configure()
    assert project.store.get("puid:u1") is None
    # Once the table has as many commits as before, only their content tells the two histories apart.
    assert "`longhist recover`" in project.fail("forget", "puid:u2")
    assert_refused(project, "erasures")

    def cut_short(_):
        raise OSError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "delete_all", cut_short)
        project.fail("recover")
    assert_refused(project, "erasures")
    project.run("recover")
    assert project.run("inspect", "puid:u1")["vectors"][0]["warehouse"]["vector"] is None

    project.log("2.csv", [event("seen-later", 1), event("new", 1)])
    project.run("refresh", "--full")
    found = project.vectors(["puid:u1", "puid:u2", "puid:seen-later", "puid:u3", "puid:new"])
    assert [user for user, vector in found.items() if vector] == ["puid:u3", "puid:new"]
    assert {"puid:u1", "puid:u2", "puid:seen-later"}.isdisjoint(project.timelines())
    project.run("status")


def test_restore_from_before_a_refresh_is_refused(served):
    project, _, _ = served
    restore = back_up(project)
    project.store.notify_click("puid:u1")
    project.run("refresh", "--clicks")
    restore()
    assert_refused(project, "vectors")
    project.run("recover")
    assert project.store.get("puid:u1").cutoff.isoformat() == day(3)


def test_copy_of_the_warehouse_cannot_touch_the_originals_redis_until_it_takes_over(served, tmp_path):
    project, first, second = served
    copy = Project(shutil.copytree(project.folder, tmp_path / "copy"), project.redis_url)
    assert_refused(copy, "is a copy", f"promote {second} --force")
    assert project.store.live_version() == first
    project.run("status")

    assert copy.run("recover")["rebuilt"] is False
    copy.run("status")
    assert_refused(project, "is a copy")
    assert "is a copy" in project.fail("forget", "puid:u1")
    assert project.store.get("puid:u1") is not None


def test_renamed_folder_is_the_same_warehouse(served, tmp_path):
    project, _, _ = served
    assert Project(project.folder.rename(tmp_path / "renamed"), project.redis_url).run("publish")["written"] == 6


@pytest.mark.parametrize("restart", [True, False], ids=["restarted", "loaded in place"])
def test_redis_from_an_old_snapshot_turns_status_red_and_the_next_run_mends_it(served, server, restart):
    project, _, second = served
    snapshot = {key: project.redis.dump(key) for key in project.redis.keys("*")}
    project.redis.save()
    project.run("forget", "puid:u1")
    project.run("promote", second, "--force")
    if restart:
        server.restart()
        with pytest.raises(VersionUnavailableError, match="snapshot"):
            project.store.get("puid:u1")
    else:
        project.redis.flushall()
        with project.redis.pipeline() as pipeline:
            for key, value in snapshot.items():
                pipeline.restore(key, 0, value)
            pipeline.execute()
    failures = " ".join(project.run("status", exit_code=1)["failures"])
    assert "1 forgotten users" in failures
    assert f"{second} (live)" in failures.partition("but the warehouse serves")[2]
    assert ("restarted from a snapshot" in failures) == restart

    project.run("refresh", "--clicks")
    assert (project.store.get("puid:u1"), project.store.get("puid:u2").model_version) == (None, second)
    project.run("status")


def test_status_is_red_when_redis_can_evict_and_says_when_it_has(served):
    project, _, _ = served
    project.redis.config_set("maxmemory-policy", "volatile-lru")
    project.redis.config_set("maxmemory", "1gb")
    (failure,) = project.run("status", exit_code=1)["failures"]
    assert "Set it to noeviction" in failure
    project.redis.config_set("maxmemory-policy", "volatile-ttl")
    project.redis.set("another program's", bytes(8 << 20), ex=3600)
    project.redis.config_set("maxmemory", project.redis.info("memory")["used_memory"] - (4 << 20))
    eventually(lambda: project.redis.info("stats")["evicted_keys"])
    project.redis.config_set("maxmemory", 0)
    assert "has evicted keys" in project.fail("status")
    project.run("publish")
    project.run("status")


def test_status_is_red_when_redis_stays_behind_the_warehouse(served):
    project, first, _ = served
    project.log("2.csv", [event("new", 1)])
    project.load()
    project.run("encode", "--full", "--cutoff", datetime.now(UTC).isoformat())
    project.run("publish", "--shard", "0/1024")
    model = project.run("status")["models"][first]
    assert (model["in_redis"], model["outdated_in_redis"]) == (0.8571, 0.8571)
    project.configure(more='[status]\npublish_overdue_after = "0s"')
    assert "the latest vector of 7 of 7 users" in project.fail("status")
    project.run("publish")
    project.run("status")
    project.redis.delete(*project.redis.keys(f"*{digest('puid:new').hex()}"))
    project.configure()
    assert "holds only 85.7%" in project.fail("status")


def test_click_refreshes_rebuild_an_emptied_redis_a_shard_at_a_time(served):
    project, _, _ = served
    project.configure(redis="publish_shards = 3\nrecent_events = true")
    project.redis.flushall()
    written = []
    for _ in range(3):
        with pytest.raises(VersionUnavailableError):
            project.store.get("puid:u1")
        written.append(project.run("refresh", "--clicks")["written"])
    assert sum(written) == 6 > max(written)
    project.run("status")


def test_status_is_red_until_recent_events_are_seeded(served):
    project, _, _ = served
    project.configure(redis="recent_events = true")
    assert "lacks recent events" in project.fail("status")
    for index in range(2):
        project.run("publish", "--shard", f"{index}/2")
    project.run("status")


def test_shards_publish_everyone_once_and_only_the_last_makes_the_version_readable(served):
    project, first, _ = served
    project.run("forget", "puid:u0")
    project.run("encode", "--full")
    project.redis.flushall()
    reports = []
    for index in (2, 0, 1):
        with pytest.raises(VersionUnavailableError):
            project.store.get("puid:u1")
        project.fail("status")
        reports.append(project.run("publish", "--shard", f"{index}/3"))
    assert [report["incomplete"] for report in reports] == [[first], [first], []]
    assert sum(report["written"] for report in reports) == 5 > max(report["written"] for report in reports)
    assert [bool(found) for found in project.store.get_many(f"puid:u{n}" for n in range(6))] == [False] + [True] * 5
    project.run("status")
    assert "is not served" in project.fail("publish", "--model", "other", exit_code=2)

import pytest
from project import crowd, day, event

from longhist.featurestore import VersionUnavailableError


def test_version_is_served_and_kept_fresh_from_promote_until_retire(project):
    project.log("1.csv", [event("1", 1)])
    project.load()
    old, new = project.serve(), project.new_model()
    with pytest.raises(VersionUnavailableError):
        project.store.get("puid:1", model_version=new)

    assert project.run("promote", new, "--force", "--beside")["live"] == old == project.store.live_version()
    project.log("2.csv", [event("2", 1)])
    assert project.run("refresh")["encoded"] == 2
    one, other = (project.store.get("puid:2", model_version=version) for version in (old, new))
    assert (one.model_version, other.model_version) == (old, new)
    assert (one.vector != other.vector).any()

    assert project.run("promote", new, "--force")["encoded"] == 0
    assert project.store.get("puid:2").model_version == new
    assert "is live" in project.fail("retire", new)
    project.run("retire", old)
    with pytest.raises(VersionUnavailableError):
        project.store.get("puid:1", model_version=old)
    assert not project.redis.keys(f"*{old}*")
    assert [model["state"] for model in project.run("models")["models"]] == ["retired", "live"]


def test_rollback_refreshes_the_previous_version_and_a_rerun_goes_no_further(project):
    first = project.serve()
    assert "No version was live before" in project.fail("rollback")
    second = project.serve()
    project.serve()
    project.run("retire", second)
    project.log("1.csv", [event("1", 1)])
    project.run("refresh")
    report = project.run("rollback")
    assert (report["live"], report["encoded"], project.store.get("puid:1").model_version) == (second, 1, second)
    assert project.run("rollback")["live"] == second
    assert project.run("promote", first, "--force")["live"] == first
    assert project.run("rollback")["live"] == second


def test_partly_encoded_version_is_never_served(project):
    project.log("1.csv", crowd(20))
    project.load()
    live, new = project.serve(), project.new_model()
    project.run("encode", "--model", new, "--shard", "0/2", "--cutoff", day(9))
    project.run("publish")
    with pytest.raises(VersionUnavailableError):
        project.store.get("puid:u1", model_version=new)
    assert project.store.live_version() == live
    report = project.run("promote", new, "--force", "--cutoff", day(9))
    assert 0 < report["encoded"] < report["written"] == 20


def test_promote_first_checks_that_redis_has_room(project):
    project.log("1.csv", crowd(3000, 1))
    project.load()
    version = project.new_model()
    project.redis.config_set("maxmemory", project.redis.info("memory")["used_memory"] + 300_000)
    try:
        assert "MB free" in project.fail("promote", version, "--force")
    finally:
        project.redis.config_set("maxmemory", 0)
    assert project.run("models")["served"] == project.warehouse.vectors.staged() == []


def test_unknown_version_exits_2_and_suggests_the_nearest(project):
    version = project.new_model()
    assert f'Did you mean "{version}"' in project.fail("promote", version[:-1], exit_code=2)

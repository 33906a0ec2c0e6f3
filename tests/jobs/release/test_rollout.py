import contextlib
from pathlib import Path

import pytest
from project import crowd, day, event

from longhist.featurestore import VersionUnavailableError, bytes_per_record
from longhist.jobs.errors import JobError
from longhist.model import Scorer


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


def test_version_whose_publishing_is_left_to_shards_goes_live_only_after_them(project):
    project.log("1.csv", crowd(20))
    project.load()
    live, new = project.serve(), project.serve("--beside", "--no-publish")
    project.run("publish", "--model", new, "--shard", "0/2")
    assert "does not hold all of" in project.fail("promote", new, "--force", "--no-publish")
    assert project.store.live_version() == live
    project.run("publish", "--model", new, "--shard", "1/2")
    assert project.run("promote", new, "--force", "--no-publish")["written"] == 0
    assert {found.model_version for found in project.vectors([f"puid:u{n}" for n in range(20)]).values()} == {new}


@contextlib.contextmanager
def room_for(project, vectors, version):
    """Redis's use moves a little with its clients' buffers, so leave a margin of some hundred vectors."""
    size = vectors * bytes_per_record(project.warehouse.models.manifest(version).width)
    project.redis.config_set("maxmemory", project.redis.info("memory")["used_memory"] + size)
    try:
        yield
    finally:
        project.redis.config_set("maxmemory", 0)


def test_room_check_counts_only_vectors_that_are_still_to_be_written(project):
    project.log("1.csv", [*crowd(6000, 1), *(event(f"u{user}", 20) for user in range(50))])
    project.load()
    version = project.new_model()
    promote = ["promote", version, "--force", "--cutoff", day(21)]
    with room_for(project, 3000, version):
        assert "6,000 vectors" in project.fail(*promote)
        assert project.run("models")["served"] == project.warehouse.vectors.staged() == []
        project.configure(redis='active_within = "5d"')
        assert project.run(*promote, "--dry-run")["failures"] == []

    project.configure()
    project.run(*promote, "--beside")
    project.redis.delete(*project.redis.keys("*covered*"))  # as a promote leaves it when killed while it publishes
    with room_for(project, 3000, version):
        assert project.run(*promote)["live"] == version


def test_retire_old_keeps_the_live_version_the_one_before_and_those_served_beside(project):
    oldest, kept_beside = project.serve(), project.serve()
    project.serve()
    withdrawn = project.run("models")["live"]
    project.run("rollback")
    previous, trial, newest = project.serve(), project.serve("--beside"), project.new_model()
    project.run("promote", kept_beside, "--force", "--beside")
    assert project.run("promote", newest, "--force", "--retire-old")["retired"] == [oldest, withdrawn]
    assert project.run("models")["served"] == [kept_beside, previous, trial, newest]
    assert not project.redis.keys(f"*{oldest}*")


def test_rollback_to_a_served_version_switches_before_it_reads_any_timeline(project):
    project.log("1.csv", [event("1", 1)])
    project.load()
    first, second = project.serve(), project.serve()
    project.log("2.csv", [event("2", 1)])
    project.load()
    for file in project.warehouse.timelines.pin().files:
        Path(file.uri).write_bytes(b"unreadable")
    assert project.run("rollback", "--if-served")["live"] == first == project.store.live_version()
    project.warehouse.rollout.record("promote", second)
    assert "damaged" in project.fail("rollback")
    assert project.store.get("puid:1").model_version == first


def test_rollback_if_served_leaves_a_retired_version_to_the_full_rollback(project):
    first, second = project.serve(), project.serve()
    project.run("retire", first)
    report = project.run("rollback", "--if-served")
    assert (report["model_version"], report["live"]) == (first, second)


def test_version_is_not_served_until_its_export_is_in_the_warehouse(project):
    version = project.new_model()
    with pytest.raises(JobError, match=f"longhist export {version}"):
        project.warehouse.exports.folder(version)
    towers = project.warehouse.models.folder(version) / "towers.safetensors"
    weights = towers.read_bytes()
    towers.write_bytes(b"damaged")
    assert "is damaged" in project.fail("promote", version, "--force")
    assert project.run("models")["served"] == []

    towers.write_bytes(weights)
    project.run("promote", version, "--force")
    scorer = Scorer.load(project.warehouse.exports.folder(version))
    assert project.run("export", version)["folder"] == str(project.warehouse.exports.folder(version))
    assert scorer.score(None, [], {}, [{"item_id": "x"}]).shape == (1,)


def test_unknown_version_exits_2_and_suggests_the_nearest(project):
    version = project.new_model()
    assert f'Did you mean "{version}"' in project.fail("promote", version[:-1], exit_code=2)

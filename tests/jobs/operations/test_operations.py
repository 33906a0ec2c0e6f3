import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from project import assert_same_vectors, crowd, day, event
from prometheus_client.parser import text_string_to_metric_families

from longhist.featurestore import digest
from longhist.jobs.config import load_config
from longhist.jobs.redis_connection import connect
from longhist.model.inputs.history import to_micros


def test_status_shows_sources_coverage_and_stray_clicks_and_fails_when_overdue(project):
    project.log(
        "1.csv", [*crowd(3), event("bad", 1, surface="?"), {"timestamp": day(6), "puid": "u1", "impression_id": "z"}]
    )
    project.load()
    version = project.serve()
    project.log("2.csv", [event("not yet encoded", 7)])
    project.load()
    report = project.run("status")
    source, model = report["sources"]["log"], report["models"][version]
    assert (source["newest_file"], source["newest_event_at"], source["rejected_rows"]) == ("logs/2.csv", day(7), 1)
    assert (model["users"], model["coverage"], model["in_redis"], model["median_vector_age_days"]) == (4, 0.75, 1, 2)
    assert report["clicks_without_impression"] == 1

    families = text_string_to_metric_families(project.invoke("status", "--prometheus").stdout)
    metrics = {family.name: family.samples[0] for family in families}
    coverage = metrics["longhist_model_coverage"]
    assert (coverage.labels, coverage.value) == ({"name": "longhist", "model_version": version}, 0.75)
    assert metrics["longhist_source_newest_event_timestamp_seconds"].value == datetime.fromisoformat(day(7)).timestamp()
    assert (metrics["longhist_failures"].value, metrics["longhist_model_readable"].value) == (0, 1)

    project.redis.flushall()
    project.configure('[sources.log]\npath = "logs"\noverdue_after = "1s"')
    time.sleep(1)
    silent, emptied = project.run("status", exit_code=1)["failures"]
    assert "Source log is overdue" in silent
    assert "`longhist publish`" in emptied


def test_status_names_surfaces_that_the_model_leaves_out(project):
    project.serve()
    project.file.write_text(project.file.read_text().replace("[surfaces]", '[surfaces]\nvideo = "ads"'))
    assert any("not trained with video" in warning for warning in project.run("status")["warnings"])


def tamper(project, version, user, change):
    """Put a changed vector in Redis, under a sound header."""
    with connect(load_config(project.file), project.warehouse) as writer:
        (record,) = writer.records(version, [digest(user)])
        header = {"cutoff": to_micros(record.cutoff), "last_event_at": to_micros(record.last_event_at)}
        header |= {"timelines_version": record.timelines_version, "fingerprint": np.uint64(record.fingerprint)}
        writer.update(version).write([digest(user)], change(record.vector)[None], **header)


@pytest.mark.parametrize("users", [1, 12])
def test_audit_catches_half_the_channels_zeroed_and_allows_rounding(project, users):
    project.log("1.csv", [row | {"clicked": 1} for row in crowd(users)])
    project.load()
    version, everyone = project.serve(), [f"puid:u{number}" for number in range(users)]
    manifest, rng = project.warehouse.models.manifest(version), np.random.default_rng(0)
    channels, encoded = np.arange(manifest.width), manifest.size.output_width

    def audit_after(factors, *arguments, exit_code):
        project.run("publish")
        for user in everyone:
            tamper(project, version, user, lambda vector: vector * factors)
        return project.run("audit", *arguments, exit_code=exit_code)

    bf16_rounding = 1 + (channels < encoded) * rng.uniform(-1, 1, manifest.width) / 256
    assert audit_after(bf16_rounding, "--users", 1, exit_code=0)["matched"] == 1
    for kept in (channels < manifest.width // 2, (channels < encoded // 2) | (channels >= encoded)):
        assert audit_after(kept, "--users", 1, exit_code=1)["mismatched"] == 1
        assert project.run("audit", "--users", users, exit_code=1)["mismatched"] == users


def test_audit_passes_on_a_sound_redis_and_catches_a_wrong_or_missing_vector(project):
    project.log("1.csv", crowd(5))
    project.load()
    version = project.serve("--cutoff", day(9))
    project.log("late.csv", [event("u0", 0)])
    project.load()
    report = project.run("audit")
    assert (report["matched"], report["outdated"]) == (4, 1)

    tamper(project, version, "puid:u1", np.negative)
    project.redis.delete(*project.redis.keys(f"*{digest('puid:u2').hex()}"))
    report = project.run("audit", exit_code=1)
    assert (report["mismatched"], report["missing"]) == (1, 1)
    project.run("publish")
    project.run("audit")


def test_upkeep_compacts_and_prunes_without_changing_what_is_read(project):
    project.serve()
    for number in range(3):
        project.log(f"{number}.csv", crowd(40, seed=number))
        project.run("refresh", "--full")
    users, timelines = [f"puid:u{number}" for number in range(40)], project.timelines()
    vectors, reading = project.vectors(users), project.warehouse.timelines.pin()

    project.run("upkeep")
    assert len(project.warehouse.timelines.pin().files) == 1 < len(reading.files)
    assert sum(file.rows for file in project.warehouse.vectors.table.snapshot().files) == 40
    assert sum(map(len, reading.scan())) == 40  # a job that began before it still finds its files
    assert project.timelines() == timelines
    project.redis.flushall()
    project.run("publish")
    assert_same_vectors(project.vectors(users), vectors)
    assert project.run("refresh", "--full")["encoded"] == 0

    project.configure(more="[storage]\nbuckets = 3")
    project.run("upkeep")
    assert project.timelines() == timelines


def test_events_are_deleted_only_where_a_retention_is_set(project):
    recent = (datetime.now(UTC) - timedelta(days=5)).isoformat()
    project.log("1.csv", [event("1", -900, "old"), event("1", 0, "recent") | {"timestamp": recent}, event("2", -900)])
    project.load()
    project.serve()
    project.run("upkeep")
    assert project.items("puid:1") == ["old", "recent"]
    project.configure(more='[storage]\nretention = "365d"')
    project.run("upkeep")
    assert project.items("puid:1") == ["recent"]
    assert project.run("refresh")["encoded"] == 1
    assert project.store.get("puid:2") is None


def test_text_from_logs_cannot_drive_the_terminal(project):
    project.log("1.csv", [event("1", 1, text="\x1b[2Jgotcha")])
    project.load()
    assert "\\x1b[2Jgotcha" in project.invoke("inspect", "puid:1").stdout

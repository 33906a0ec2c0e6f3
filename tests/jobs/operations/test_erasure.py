from datetime import UTC, datetime, timedelta

import pytest
from project import Project, crowd, day, event

SECRET = "wK7-secret"


def test_forgotten_user_is_hidden_at_once_and_upkeep_removes_the_bytes(project):
    project.configure(more='[storage]\nvacuum_after = "0s"')
    theirs = [event(SECRET, 1, text=f"{SECRET} query"), event(SECRET, 2) | {"timestamp": "2999-01-01"}]
    project.log("1.csv", [*crowd(20), *theirs])
    project.put("2.csv", f"timestamp,puid,surface\n{day(1)},u1,feed\n{SECRET},cut short\n")
    project.put("refused.csv", f"timestamp,puid,surface\n{SECRET},u1,feed,\n")
    project.load(exit_code=1)
    (project.folder / "logs/refused.csv").unlink()
    versions = [project.serve(), project.serve()]
    project.store.notify_click(f"puid:{SECRET}")
    project.log("3.csv", [event(SECRET, 3)])
    project.load()
    assert project.run("encode", "--full")["encoded"] == 2  # a run under way: its vectors wait for `publish`
    others = {user: events for user, events in project.timelines().items() if SECRET not in user}
    assert project.files_holding(SECRET)

    requests = project.folder / "requests.txt"
    requests.write_text(f"\ufeffpuid:{SECRET}\r\n\r\nuniq:unknown\r\n")
    result = project.invoke("forget", "--from-file", requests)
    assert result.exit_code == 0
    assert SECRET not in result.output
    assert "raw logs" in result.output

    def is_gone():
        return project.timelines() == others and not any(
            project.store.get(f"puid:{SECRET}", model_version=v) for v in versions
        )

    assert is_gone()
    assert project.run("status")["pending_clicks"] == 0
    project.run("publish")
    assert is_gone()
    project.redis.flushall()
    project.run("publish")
    assert is_gone()
    project.log("delivered again.csv", theirs[:1])
    project.run("refresh", "--full")
    assert is_gone()

    project.run("upkeep")
    assert project.files_holding(SECRET) == []
    assert is_gone()
    assert project.run("publish")["written"] == 40


def test_user_who_comes_back_starts_a_new_history(project):
    project.configure(model='lag = "0s"')
    project.log("1.csv", [event("1", 1, "old")])
    project.load()
    project.serve()
    project.run("forget", "puid:1")
    project.log("2.csv", [event("1", 0, "new") | {"timestamp": datetime.now(UTC).isoformat()}])
    assert project.run("refresh")["tokens"] == 2
    assert project.items("puid:1") == ["new"]
    assert project.store.get("puid:1") is not None


@pytest.mark.parametrize(
    "typed",
    ["42", "puid:", "puid:392, puid:280", "puid:392 puid:280", "puid:392,280", "puid:392\t", "puid:1.23457E+17"],
)
def test_id_that_may_not_mean_what_was_typed_is_refused_rather_than_ignored(tmp_path, redis_url, typed):
    project = Project(tmp_path, redis_url)
    message = project.fail("forget", "puid:1", typed, exit_code=2)
    assert message.startswith("User 2 of 2")
    assert "Nobody was forgotten" in message
    assert "392" not in message
    assert len(project.warehouse.erasures.load().rows) == 0


def test_forget_reads_ids_as_ingest_does_and_reports_who_had_data(project):
    project.log("1.csv", [event(user, 1) for user in ("392", "280", "Smith, J", "kept")])
    project.load()
    project.log("2.csv", [event("not merged", 1)])
    project.run("ingest")
    assert "puid:42" in project.fail("inspect", "392", exit_code=2)
    assert len(project.run("inspect", "puid:392 ")["events"]) == 1

    report = project.run("forget", "puid:392 ", "", "puid:280.0", "puid:nobody", "puid:Smith, J", "puid:not merged")
    assert (report["forgotten"], report["had_data"]) == (5, 4)
    assert "by position: 3)" in report["warnings"][0]
    project.run("merge")
    assert list(project.timelines()) == ["puid:kept"]
    assert "does not exist" in project.fail("forget", "--from-file", project.folder / "typo.txt", exit_code=2)


def test_status_is_red_while_an_erasure_is_past_its_day_and_its_bytes_are_on_disk(project):
    project.log("1.csv", [event(user, -900) for user in (SECRET, "recent", "kept")])
    project.load()
    project.run("forget", "puid:recent")
    assert project.run("status")["overdue_erasures"] == 0
    project.warehouse.erasures.add([f"puid:{SECRET}", "puid:no data"], datetime.now(UTC) - timedelta(days=15))
    for _ in range(2):  # the first upkeep only takes the files out of the tables
        assert "rows of 1 users are on disk over 14 days" in project.fail("status")
        project.run("upkeep")
        assert project.files_holding(SECRET)
    project.configure(more='[storage]\nvacuum_after = "0s"')
    project.run("upkeep")
    assert project.files_holding(SECRET) == []
    project.run("status")

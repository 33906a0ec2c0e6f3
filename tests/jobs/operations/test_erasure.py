from datetime import UTC, datetime

import pyarrow.parquet as pq
from project import Project, crowd, day, event

SECRET = "wK7-secret"


def files_holding(project, text):
    def content(file):
        return repr(pq.read_table(file, partitioning=None).to_pylist()).encode() if file.suffix == ".parquet" else b""

    files = (file for file in (project.folder / "warehouse").rglob("*") if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes() + content(file)]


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
    under_way = project.run("plan", "--full")
    others = {user: events for user, events in project.timelines().items() if SECRET not in user}
    assert files_holding(project, SECRET)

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
    project.run("encode", "--plan", under_way["plan"])
    project.redis.flushall()
    project.run("publish")
    assert is_gone()
    project.log("delivered again.csv", theirs[:1])
    project.run("refresh", "--full")
    assert is_gone()

    project.run("upkeep")
    assert files_holding(project, SECRET) == []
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


def test_id_without_its_kind_is_refused_rather_than_ignored(tmp_path, redis_url):
    project = Project(tmp_path, redis_url)
    assert "Nobody was forgotten" in project.fail("forget", "puid:1", "42", exit_code=2)
    assert len(project.warehouse.erasures.load().rows) == 0

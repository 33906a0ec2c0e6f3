"""`init --from` and `ingest --dry-run`."""

import json
import tomllib

import pytest
from click.testing import CliRunner
from project import day

from longhist.jobs.cli import main
from longhist.jobs.config import load_config
from longhist.jobs.ingest.draft import draft_config


def draft(folder, name, text):
    (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    (folder / "longhist.toml").write_text(draft_config(str(file), folder))
    load_config(folder / "longhist.toml")
    return tomllib.loads((folder / "longhist.toml").read_text())


def test_draft_finds_nested_fields_surfaces_and_the_files_like_it(tmp_path):
    row = {"at": day(1), "user": {"id": 1}, "props": {"Ad ID": "a", "click": "maybe"}, "surface": "shop top"}
    config = draft(tmp_path, "logs/dt=2026-01-02/ads-01.json", json.dumps(row | {'odd\n"name': "x\n[y]"}))
    assert "[y]" not in (tmp_path / "longhist.toml").read_text()
    assert config["surfaces"] == {"shop top": "organic"}
    assert config["sources"]["log"] == {
        "path": "logs/dt=*/ads-*.json",
        "columns": {"timestamp": "at", "puid": "user.id", "item_id": "props.`Ad ID`", "surface": "surface"},
    }


def test_draft_notices_that_a_file_has_no_header(tmp_path):
    source = draft(tmp_path, "a.tsv", f"7\t{day(1)}\n8\t{day(2)}\n")["sources"]["log"]
    assert (source["header"], source["columns"]["timestamp"]) == (False, "_c1")


@pytest.mark.parametrize(
    ("name", "message"), [("none.csv", "is not there"), ("a.dat", "`format`"), ("a.csv", "exists")]
)
def test_draft_that_cannot_be_made_says_why_and_overwrites_nothing(tmp_path, name, message):
    for file in ("a.dat", "a.csv", "longhist.toml"):
        (tmp_path / file).write_text("a,b\n1,2\n")
    result = CliRunner().invoke(main, ["init", str(tmp_path), "--from", str(tmp_path / name)])
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert (tmp_path / "longhist.toml").read_text() == "a,b\n1,2\n"


def test_drafted_config_can_be_tried_on_a_sample_without_writing_anything(project):
    rows = [
        f"{1767261600000 + number},{number % 7},ad{number},Garden hose,{number % 2},{number % 4 == 0}"
        for number in range(1500)
    ]
    log = project.put(
        "2026-01-01.csv", "\n".join(["time_ms,User ID,ad_id,title,slot,is_click", "soon,1,a,b,1,0", *rows])
    )
    project.file.unlink()
    assert CliRunner().invoke(main, ["init", str(project.folder), "--from", str(log)]).exit_code == 0
    before = sorted(project.folder.rglob("*"))

    sample = project.run("ingest", "--dry-run")["sources"]["log"]
    assert [sample[name] for name in ("rows", "accepted", "rejected", "users", "clicks")] == [1000, 999, 1, 7, 250]
    assert sample["events"][1] == {
        "user": "puid:1",
        "timestamp": "2026-01-01T10:00:00.001000+00:00",
        "surface": "feed",
        "item_id": "ad1",
        "text": "Garden hose",
        "position": 2,
    }
    assert [(each["reason"], each["value"]) for each in sample["rejects"]] == [
        ("no timestamp that can be read", "soon")
    ]

    project.put("2026-01-02.csv", "time_ms,ad_id\n1767261600000,a\n")
    result = project.invoke("ingest", "--dry-run")
    assert (result.exit_code, 'it has no column "is_click"' in result.stderr) == (1, True)
    assert all(shown in result.stdout for shown in ("puid:1", "Garden hose", 'such as "soon"'))
    assert sorted(project.folder.rglob("*")) == sorted([*before, log.with_name("2026-01-02.csv")])

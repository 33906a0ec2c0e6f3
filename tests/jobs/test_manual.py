import re
from pathlib import Path

from longhist.jobs.cli import main
from longhist.jobs.config import load_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_walk_through_ends_in_a_vector(project, monkeypatch, capsys):
    monkeypatch.setenv("LONGHIST_REDIS_URL", project.redis_url)
    project.put("2026-12-01.csv", block("first-vector.md", "csv"))
    project.file.write_text(block("first-vector.md", "toml"))
    assert project.load()["accepted"] == 3
    project.serve()
    exec(block("first-vector.md", "python"))
    assert capsys.readouterr().out.startswith("(1024,) 2 days")

    monkeypatch.chdir(project.folder)
    exec(block("storage.md", "python"))


def test_example_config_loads(tmp_path):
    (tmp_path / "longhist.toml").write_text(block("configuration.md", "toml"))
    assert load_config(tmp_path / "longhist.toml").sources["impressions"].catalog


def test_every_command_is_in_the_reference():
    reference = (ROOT / "docs/commands.md").read_text()
    assert [name for name in main.commands if not re.search(f"`{name}[ `]", reference)] == []


def test_links_and_cited_tests_exist():
    tests = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    for page in PAGES:
        text = page.read_text()
        assert [link for link in re.findall(r"\]\(([^)#:]+)[#)]", text) if not (page.parent / link).exists()] == [], (
            page
        )
        assert set(re.findall(r"`(test_\w+)`", text)) <= tests, page

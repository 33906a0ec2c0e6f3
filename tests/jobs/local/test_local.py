import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from processes import await_death

from longhist.jobs.config import load_config
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.local.demo import run_demo
from longhist.jobs.local.init import init
from longhist.jobs.local.servers import local_redis, serve, wait_until
from longhist.jobs.local.stack import sole_use

ROOT = Path(__file__).parents[3]
SYSTEM_PACKAGES = ROOT / "scripts" / "system-packages"


def test_a_child_process_and_its_children_die_with_a_parent_that_is_killed():
    script = """
import sys, time
from longhist.jobs.local.child_process import child_process
with child_process(["sh", "-c", "sleep 600 & echo $$ $!; wait"]):
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.kill()
    assert len(pids) == 2
    await_death(pids)


def test_a_server_that_stops_while_starting_is_quoted(tmp_path):
    with serve("broken", ["sh", "-c", "echo port in use; exit 3"], tmp_path) as server:  # noqa: SIM117
        with pytest.raises(JobError, match=r"(?s)broken stopped with 3.*port in use"):
            wait_until(lambda: False, [server], "It")


def test_a_missing_redis_names_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(JobError, match=r"Install it with: .*install redis"), local_redis(tmp_path):
        pass


def test_a_folder_runs_one_stack_at_a_time(tmp_path):
    lock = tmp_path / ".longhist" / "lock"
    with sole_use(lock), pytest.raises(JobError, match="already running"), sole_use(lock):
        pass
    with sole_use(lock):
        pass


def test_init_overwrites_nothing(tmp_path):
    config, dag_file = init(tmp_path).written
    config.write_text("mine")
    dag_file.unlink()
    again = init(tmp_path)
    assert (again.kept, again.written, config.read_text()) == ([config], [dag_file], "mine")


def test_the_defaults_shown_in_a_new_config_are_the_defaults(tmp_path, monkeypatch):
    monkeypatch.delenv("LONGHIST_REDIS_URL", raising=False)
    file = init(tmp_path).written[0]
    defaults = load_config(file).model_dump()
    assert defaults["model"]["size"] == "small"  # "paper" would take days on the machine of a first try
    file.write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", file.read_text()))
    shown = load_config(file).model_dump()
    shown["sources"]["impressions"] |= {"where": None, "columns": {}}
    shown["airflow"]["command"] = shown["model"]["target_surface"] = None
    assert shown == defaults


@pytest.mark.parametrize(
    ("java", "manager", "command"),
    [
        ("1.8.0_402", "apt-get", "sudo apt-get install -y --no-install-recommends default-jre-headless redis-server"),
        ("21.0.2", "dnf", "sudo dnf install -y redis"),
        ("11.0.2", "brew", "brew install openjdk@17 redis"),
    ],
)
def test_system_packages_names_what_it_cannot_install(tmp_path, java, manager, command):
    programs = {
        "java": f"echo 'openjdk version \"{java}\"' >&2",
        "id": "echo 1000",
        "sudo": "exit 1",
        manager: "exit 1",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("env", "grep", "head", "sed"):
        (tmp_path / name).symlink_to(shutil.which(name))
    done = subprocess.run([SYSTEM_PACKAGES], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith(f"Run: {command}\n")


def test_a_wheel_would_hold_every_package():
    """An editable install finds a package that pyproject.toml leaves out, so no other test would notice."""
    layout = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    inits = [file for folder in layout["package-dir"].values() for file in (ROOT / folder).rglob("__init__.py")]
    assert {".".join(["longhist", *file.parent.relative_to(ROOT).parts]) for file in inits} == set(layout["packages"])


def test_the_demo_refuses_a_folder_that_holds_other_files(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "mine.csv").write_text("mine")
    with pytest.raises(UsageError, match="not an earlier demo's"), run_demo(tmp_path):
        pass
    assert [file.name for file in tmp_path.rglob("*")] == ["logs", "mine.csv"]

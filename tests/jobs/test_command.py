"""What all commands share: thread counts, and how they print."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from longhist.featurestore.errors import ForeignKeysError, RedisUnavailableError
from longhist.jobs import cpus
from longhist.jobs.cli.command import command
from longhist.jobs.errors import JobError, TransientError, UsageError

IN_TASK = {"LONGHIST_TASK": "1"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "9600000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_limit_caps_the_cpu_count(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "CGROUP", tmp_path)
    monkeypatch.setattr(cpus, "_visible_cpus", lambda: 64)
    assert cpus.cpu_count() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups, and GNU OpenMP")
def test_torch_and_arrow_load_with_the_containers_limit_and_do_not_spin(tmp_path):
    (tmp_path / "cpu.max").write_text("300000 100000\n")
    script = """
import pathlib, sys
from longhist.jobs import cli, cpus
cpus.CGROUP, cpus._visible_cpus = pathlib.Path(sys.argv[1]), lambda: 64

@cli.command.command(needs_config=False)
def threads():
    import pyarrow, torch
    return {"arrow": pyarrow.cpu_count()}

threads(["--json"])
"""
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment["OMP_DISPLAY_ENV"] = "VERBOSE"
    done = subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, capture_output=True, text=True)
    assert json.loads(done.stdout) == {"arrow": 3}
    assert "OMP_NUM_THREADS = '3'" in done.stderr
    assert "GOMP_SPINCOUNT = '1000'" in done.stderr


@pytest.mark.parametrize(
    ("error", "exit_code", "transient"),
    [
        (JobError("v1 is live."), 1, False),
        (UsageError("No such file."), 2, False),
        (ForeignKeysError("Another warehouse's keys."), 1, False),
        (TransientError("Spark failed."), 1, True),
        (RedisUnavailableError("Redis is down."), 1, True),
        (OSError("No space left."), 1, True),
    ],
)
def test_a_task_is_told_whether_an_error_may_pass(error, exit_code, transient):
    @command(needs_config=False)
    def failing():
        raise error

    in_task = CliRunner().invoke(failing, ["--json"], env=IN_TASK)
    assert (in_task.exit_code, json.loads(in_task.stdout)) == (exit_code, {"error": str(error), "transient": transient})
    in_shell = CliRunner().invoke(failing, ["--json"])
    assert (in_shell.exit_code, in_shell.stdout, in_shell.stderr) == (exit_code, "", f"{error}\n")


def test_a_task_gets_the_readable_report_and_each_warning_once():
    @dataclass
    class Report:
        rows: int
        warnings: list[str]

    @command(needs_config=False)
    def counting():
        return Report(1234, ["One.", "Two."])

    result = CliRunner().invoke(counting, ["--json"], env=IN_TASK)
    assert result.stderr.splitlines() == ["rows      1,234", "[WARNING] One.", "[WARNING] Two."]
    assert json.loads(result.stdout) == {"rows": 1234, "warnings": ["One.", "Two."]}

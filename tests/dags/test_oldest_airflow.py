"""Managed Airflow: the oldest supported release, with the light package, and the commands in another environment."""

import json
import subprocess
from pathlib import Path

import pytest
from processes import eventually
from project import crowd

from longhist.jobs.config import load_config
from longhist.jobs.local import airflow
from longhist.jobs.local.child_process import LONGHIST
from longhist.jobs.local.stack import local_stack

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / "build" / "oldest-airflow" / "bin" / "python"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON.exists(), reason="needs `make build/oldest-airflow`")]


def test_pods_run_on_its_kubernetes_provider():
    tests = Path(__file__).with_name("test_pods.py")
    subprocess.run([PYTHON, "-m", "pytest", "-q", f"--confcutdir={tests.parent}", tests], cwd=ROOT, check=True)


def test_a_promote_and_a_click_reach_redis(project, monkeypatch):
    monkeypatch.setattr(airflow, "AIRFLOW", (str(PYTHON), "-P", "-m", "airflow"))
    monkeypatch.setenv("AIRFLOW_CONN_VECTORS", project.redis_url)
    project.log("log.csv", crowd(10))
    project.load()
    version, store = project.new_model(), project.store
    project.configure(more=f'[airflow]\nretries = 0\nredis_connection = "vectors"\ncommand = {json.dumps(LONGHIST)}')
    project.file.write_text(project.file.read_text().replace(f'url = "{project.redis_url}"', ""))

    with local_stack(load_config(project.file)) as stack:
        api = stack.airflow.api
        assert api.call("GET", "/version")["version"] == "3.1.0"
        stack.watch_clicks()
        promote = api.run("longhist_promote", {"model_version": version, "force": True})
        assert not promote.failures
        assert promote["encode[0]"].report["encoded"] == 10
        before = store.get("puid:u0")

        store.notify_click("puid:u0")
        [click] = eventually(lambda: api.runs("longhist_click"))
        assert not api.wait("longhist_click", click["dag_run_id"]).failures
    assert store.get("puid:u0").cutoff > before.cutoff

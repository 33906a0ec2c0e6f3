import atexit
import logging
import os
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from kubernetes_cluster import api_server

# Importing Airflow writes to its home, and takes over logging for every other test too.
os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "WARNING"
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-")
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)


@pytest.fixture
def write_config(tmp_path):
    def write(text="", file="longhist.toml"):
        (tmp_path / file).write_text(f'{text}\n[surfaces]\nfeed = "ads"\n')
        return tmp_path / file

    return write


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        manifests = Path(__file__).parents[2] / "docker" / "kubernetes"
        cluster.kubectl("apply", "--validate=strict", "--filename", manifests)
        yield cluster


@pytest.fixture
def task_run(monkeypatch):
    """Gives a task, the context that a worker would run it in, and what it then logs and pushes."""
    from airflow.sdk.bases.operator import ExecutorSafeguard

    from longhist.dags import build_dags
    from longhist.dags.tasks.command import Command

    monkeypatch.setattr(ExecutorSafeguard, "test_mode", True)
    log, handler, lines = logging.Logger("task", logging.INFO), logging.Handler(), []
    handler.emit = lambda record: lines.append((record.levelno, record.getMessage()))
    log.addHandler(handler)
    monkeypatch.setattr(Command, "log", log)

    def task_run(config_file, dag, task, form=None, *, reports=None, try_number=1):
        dag = build_dags(config_file)[f"longhist_{dag}"]
        operator, pushed = dag.get_task(task), {}

        ti = SimpleNamespace(
            dag_id=dag.dag_id,
            task_id=task,
            map_index=-1,
            try_number=try_number,
            start_date=datetime.now(UTC),
            xcom_push=lambda key, value: pushed.update({key: value}),
            xcom_pull=lambda task_ids, key: (reports or {}).get(task_ids),
        )
        context = {"dag": dag, "task": operator, "ti": ti, "run_id": "run", "dag_run": SimpleNamespace(conf=form)}
        context["params"] = dag.params.dump() | (form or {})
        return SimpleNamespace(operator=operator, context=context, pushed=pushed, lines=lines)

    return task_run

"""The pod operator and its trigger, against a real kube-apiserver. The tests play the worker and the triggerer."""

import asyncio
import json
import logging
import sys

import pytest
from airflow.exceptions import TaskDeferred
from kubernetes_cluster import PODS, Node
from processes import eventually

from longhist.dags.tasks.exceptions import AirflowException, AirflowFailException

pytestmark = pytest.mark.slow

REPORT = {"plan": "p", "shards": ["1/2"], "rows": 7}
PRINTS = f"print('rows  7'); print('[WARNING] Two files are late.'); print({json.dumps(REPORT)!r})"


@pytest.fixture
def node(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", cluster.airflow_connection())
    with Node(cluster, {"cpu": tmp_path}) as node:
        yield node
    assert not cluster.admin.get(PODS).json()["items"]


@pytest.fixture
def task(node, tmp_path, write_config, task_run):
    """A task whose image has a Python script in the place of `longhist`."""
    config = write_config(
        'warehouse = "s3://unused"\n[airflow.kubernetes]\nenv = { LONGHIST_REDIS_URL = "redis://127.0.0.1:1" }\n'
        '[airflow.kubernetes.cpu]\nimage = "cpu"'
    )

    def task(script, dag="daily", name="merge", **options):
        (tmp_path / "longhist").write_text(f"#!{sys.executable}\n{script}")
        (tmp_path / "longhist").chmod(0o755)
        return task_run(config, dag, name, **options)

    return task


def deferred(task):
    with pytest.raises(TaskDeferred) as deferral:
        task.operator.execute(task.context)
    return deferral.value


def resumed(task, deferral):
    async def first_event():
        event = await anext(deferral.trigger.run())
        await deferral.trigger.cleanup()
        return event

    return getattr(task.operator, deferral.method_name)(task.context, asyncio.run(first_event()).payload)


def test_a_pod_holds_no_worker_and_its_log_reads_as_a_process_does(task):
    first, second = task(PRINTS), task(PRINTS)
    assert resumed(second, deferred(first)) == "Added 7 rows to the timelines."
    assert second.pushed["report"] == REPORT
    assert {(logging.INFO, "rows  7"), (logging.WARNING, "Two files are late.")} < set(second.lines)
    assert second.lines[-1] == (logging.INFO, "Added 7 rows to the timelines. See the warnings above.")


def test_a_plan_in_a_pod_hands_on_its_shards(task):
    first, second = task(PRINTS, name="plan"), task(PRINTS, name="plan")
    assert resumed(second, deferred(first)) == [["--plan=p", "--shard=1/2"]]
    assert second.operator.do_xcom_push


@pytest.mark.parametrize(
    ("script", "failure", "message"),
    [
        ("""print('{"error": "v1 is live", "transient": false}'); exit(1)""", AirflowFailException, "1: v1 is live"),
        ("import os; os.kill(os.getpid(), 9)", AirflowException, "exited with 137"),
    ],
)
def test_a_failed_pod_is_retried_unless_it_would_fail_again(task, script, failure, message):
    first, second = task(script), task(script)
    with pytest.raises(AirflowException, match=message) as raised:
        resumed(second, deferred(first))
    assert raised.type is failure


def test_a_click_refresh_waits_for_its_pod_on_the_worker(task):
    click = task(PRINTS, "click", "refresh")
    click.operator.execute(click.context)
    assert click.pushed["report"] == REPORT


def test_a_retry_takes_the_report_of_a_pod_that_finished_long_ago(node, task):
    name = deferred(task(PRINTS)).trigger.pod_name
    eventually(lambda: node.ended.get(name)).wait()
    long_ago = {"terminated": {"exitCode": 0, "finishedAt": "2020-01-01T00:00:00Z"}}
    node.report(name, node.pods[0]["spec"]["containers"][0], "Succeeded", long_ago)

    retry = task(PRINTS, try_number=2)
    try:
        retry.operator.execute(retry.context)
    except TaskDeferred as deferral:  # older providers defer even for a pod that has finished
        retry = task(PRINTS, try_number=2)
        resumed(retry, deferral)
    assert (retry.pushed["report"], len(node.pods)) == (REPORT, 1)

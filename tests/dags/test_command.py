"""The task layer, without a scheduler: around real commands, and around programs that behave as one can."""

import itertools
import json
import logging
import signal
import sys

import pytest
from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException
from processes import await_death
from project import Project

from longhist.dags import build_dags
from longhist.dags.tasks.connections import redis_url
from longhist.featurestore.address import Address

ECHO = "import json, os, sys; print(json.dumps({'argv': sys.argv[1:], 'env': dict(os.environ)}))"


@pytest.fixture
def run(write_config, task_run):
    """Run a task with a Python script in the place of `longhist`, and return the report that it pushed."""

    def run(script, dag="daily", task="ingest", form=None, settings="", before=None, reports=None):
        config = write_config(f"[airflow]\ncommand = {json.dumps([sys.executable, '-c', script])}\n{settings}")
        task = task_run(config, dag, task, form, reports=reports)
        if before:
            before(task.operator)
        task.operator.execute(task.context)
        return task.pushed["report"]

    return run


@pytest.mark.parametrize(
    ("script", "failure", "message"),
    [
        ("import sys; sys.exit('Redis cannot be reached.')", AirflowException, "1: Redis cannot be reached"),
        ("import os; os.kill(os.getpid(), 9)", AirflowException, "exited with -9"),
        ("pass", AirflowException, "printed nothing"),
        ("import sys; print('unknown key', file=sys.stderr); sys.exit(2)", AirflowFailException, "2: unknown key"),
        ("""print('{"error": "v1 is live", "transient": false}'); exit(1)""", AirflowFailException, "1: v1 is live"),
        ("""print('{"error": "Spark failed", "transient": true}'); exit(1)""", AirflowException, "1: Spark failed"),
        ("""print('{"failures": ["a.csv is refused"]}'); exit(1)""", AirflowFailException, "a.csv is refused"),
    ],
)
def test_a_failure_is_retried_unless_it_would_only_come_again(run, script, failure, message):
    with pytest.raises(AirflowException, match=message) as raised:
        run(script)
    assert raised.type is failure


def test_a_plain_mistake_is_not_retried(tmp_path, redis_url, task_run):
    project = Project(tmp_path, redis_url)

    def fails_at_once(message, *task):
        task = task_run(project.file, *task)
        with pytest.raises(AirflowFailException, match=message):
            task.operator.execute(task.context)
        assert task.lines[-1][0] == logging.ERROR

    fails_at_once("No model version", "daily", "plan")
    fails_at_once("mistyped.txt", "forget", "forget", {"from_file": "mistyped.txt"})
    fails_at_once("is live", "retire", "retire", {"model_version": project.serve()})


def test_a_log_has_the_readable_report_then_warnings_then_a_sentence(tmp_path, redis_url, task_run):
    task = task_run(Project(tmp_path, redis_url).file, "status", "status")
    sentence = task.operator.execute(task.context)
    warnings = task.pushed["report"]["warnings"]
    assert warnings
    assert task.lines[-1 - len(warnings) :] == [
        *((logging.WARNING, warning) for warning in warnings),
        (logging.INFO, f"{sentence} See the warnings above."),
    ]
    assert sentence == "No model version is live, so the ranker gets no vectors."
    assert len(task.lines) > 2 + len(warnings)
    assert not [line for _, line in task.lines if "{" in line]


def test_a_backfill_that_was_refused_is_not_followed_by_a_refresh(run):
    form = {"from": "2027-01-02", "to": "2027-01-01"}
    with pytest.raises(AirflowSkipException):
        run(ECHO, "backfill", "plan", form)


def test_retraining_gates_a_candidate_and_promotes_it_once_it_has_learned_all_days(write_config, task_run):
    config = write_config("[airflow]\nauto_promote = true")
    versions = {"train": "candidate", "train_all_days": "final", "check": "final"}
    reports = {task: {"model_version": version} for task, version in versions.items()} | {"plan": {"cutoff": "T"}}
    commands = {
        "train": "train --json --continue-from=live",
        "evaluate": "evaluate --json --model=candidate",
        "gate": "promote --json candidate --dry-run",
        "train_all_days": "train --json --continue-from=candidate --all-days",
        "check": "promote --json final --retire-old --dry-run",
        "export": "export --json final",
        "plan": "plan --json --full --model=final",
        "promote": "promote --json final --retire-old --cutoff=T",
    }
    for earlier, name in itertools.pairwise(["merge", *commands]):
        task = task_run(config, "retrain", name, reports=reports)
        assert " ".join(task.operator.command_line(task.context)) == commands[name]
        assert earlier in task.operator.upstream_task_ids


def test_recovering_needs_its_box_ticked(run):
    with pytest.raises(AirflowFailException, match="Nothing was changed"):
        run(ECHO, "recover", "recover")
    assert run(ECHO, "recover", "recover", {"confirm": True})["argv"] == ["recover", "--json"]


def test_blank_lines_in_a_form_are_ignored(run, write_config):
    form = {"users": ["", "puid:1 ", "  ", "uniq:2", ""]}
    params = build_dags(write_config())["longhist_forget"].params
    params.update(form)
    params.validate()
    assert run(ECHO, "forget", "forget", form)["argv"] == ["forget", "--json", "--", "puid:1", "uniq:2"]


def test_what_was_typed_into_a_form_arrives_as_typed(run):
    globs = ["$(touch x)", "{{ 7 * 7 }}", "--force", "a b; 'c'"]
    form = {"from": "2027-01-01", "to": "2027-01-02", "retract": globs, "dry_run": True}
    assert run(ECHO, "backfill", "backfill", form)["argv"] == [
        *("backfill", "--json", "--from=2027-01-01", "--to=2027-01-02"),
        *(f"--retract={glob}" for glob in globs),
        *("--dry-run", "--no-refresh"),
    ]


def test_a_misspelt_field_stops_the_run_before_the_command_starts(run, tmp_path):
    form = {"from": "2027-01-01", "to": "2027-01-02", "dryrun": True}
    with pytest.raises(AirflowFailException, match='Did you mean "dry_run"'):
        run("open('started', 'w')", "backfill", "backfill", form)
    assert not (tmp_path / "started").exists()


def test_a_stopped_task_stops_its_command_and_what_that_started(run, tmp_path):
    script = """
import os, signal, subprocess, time
open("pids", "w").write(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
os.kill(os.getppid(), signal.SIGUSR1)
time.sleep(600)
"""
    try:
        with pytest.raises(AirflowException, match="was stopped"):
            run(script, before=lambda task: signal.signal(signal.SIGUSR1, lambda *_: task.on_kill()))
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    await_death(map(int, (tmp_path / "pids").read_text().split()))


def test_connections_reach_the_command_through_its_environment_alone(run, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_VECTORS", "redis://writer:hunter2@127.0.0.1:7000/3")
    monkeypatch.setenv("AIRFLOW_CONN_BUCKET", "aws://key:hunter3@/?region_name=eu-west-1")
    report = run(ECHO, settings='redis_connection = "vectors"\naws_connection = "bucket"')
    assert report["argv"] == ["ingest", "--json"]
    assert report["env"]["LONGHIST_REDIS_URL"] == "redis://writer:hunter2@127.0.0.1:7000/3"
    aws = [report["env"][f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION")]
    assert aws == ["key", "hunter3", "eu-west-1"]


@pytest.mark.parametrize(
    ("fields", "shown", "options"),
    [
        ({"host": "127.0.0.1"}, "redis://127.0.0.1:6379/0", {}),
        (
            {"host": "127.0.0.1", "port": 1, "password": "a@/:#%b", "extra": '{"db": 2, "ssl": true}'},
            "rediss://127.0.0.1:1/2",
            {"password": "a@/:#%b", "db": 2, "ssl": True},
        ),
        ({"password": "redis+cluster://:p@127.0.0.1:1"}, "redis+cluster://127.0.0.1:1", {"password": "p"}),
        (
            {"host": "127.0.0.1", "extra": '{"ssl": true, "ssl_ca_certs": "/ca.pem"}'},
            "rediss://127.0.0.1:6379/0",
            {"ssl": True, "ssl_ca_certs": "/ca.pem"},
        ),
    ],
)
def test_a_redis_connection_means_what_it_does_to_airflows_provider(fields, shown, options):
    address = Address.parse(redis_url(Connection(conn_id="vectors", conn_type="redis", **fields)))
    assert (address.shown, address.options) == (shown, options)

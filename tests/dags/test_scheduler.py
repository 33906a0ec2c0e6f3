"""The shipped DAGs, run by a real scheduler on real logs, Spark, Delta and Redis. The tests share one project."""

import json
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from processes import eventually
from project import Project, crowd, day, event

from longhist.jobs.config import load_config
from longhist.jobs.errors import UsageError
from longhist.jobs.local.servers import local_redis
from longhist.jobs.local.stack import local_stack

USERS = [f"puid:u{number}" for number in range(40)]
SETTINGS = "[encode]\nshards = 2\n[airflow]\nretries = 0\nparallel_processes = 2"


@pytest.fixture(scope="module")
def project(tmp_path_factory, spark):
    with local_redis(tmp_path_factory.mktemp("redis")) as url:
        project = Project(tmp_path_factory.mktemp("dags"), url)
        project.configure(redis="publish_shards = 2", more=SETTINGS)
        project.log("first.csv", crowd(len(USERS)))
        project.load()
        project.serve()
        yield project


@pytest.fixture(scope="module")
def stack(project):
    with local_stack(load_config(project.file)) as stack:
        stack.watch_clicks()
        yield stack


@pytest.fixture(scope="module")
def api(stack):
    return stack.airflow.api


def states(run):
    return {task.task: task.state for task in run.tasks}


def total(run, count):
    return sum(task.report[count] for task in run.tasks if task.task.startswith("encode") and task.report)


def test_the_local_stack_listens_on_loopback_only(stack):
    roots = [psutil.Process(server.process.pid) for server in stack.airflow.servers.values()]
    family = [process for root in roots for process in (root, *root.children(recursive=True))]
    pids = {process.pid for process in family}
    sockets = [found for found in psutil.net_connections() if found.pid in pids and found.status == "LISTEN"]
    assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}


def test_a_refused_file_turns_the_run_red_after_the_others_have_reached_redis(project, api):
    newcomers = [f"new{number}" for number in range(10)]
    project.log("second.csv", [event(user, 6) for user in newcomers])
    refused = project.put("misread.csv", "timestamp,puid,surface\nyesterday,u1,feed\n")
    run = api.run("longhist_daily")
    refused.unlink()

    assert run.state == "failed"
    assert states(run) == {
        "ingest": "failed",
        **dict.fromkeys(["merge", "plan", "encode[0]", "encode[1]", "publish[0]", "publish[1]"], "success"),
        "status": "upstream_failed",
    }
    assert "misread.csv" in run.failures[0]
    assert total(run, "encoded") == 10
    assert all(project.store.get_many(f"puid:{user}" for user in newcomers))
    lines = [json.loads(line)["event"] for line in run["ingest"].log.read_text().splitlines()]
    assert [line for line in lines if line.startswith("Failed, and a retry would not help") and "misread.csv" in line]
    assert not [line for line in lines if line.startswith("{")]
    assert f"Wrote {run['publish[0]'].report['written']} vectors to Redis." in run["publish[0]"].log.read_text()


def test_a_run_with_nobody_to_encode_starts_no_shard_and_still_refills_an_emptied_redis(project, api):
    project.redis.flushall()
    run = api.run("longhist_weekly")
    assert states(run) == {
        **dict.fromkeys(
            ["ingest", "merge", "plan", "publish[0]", "publish[1]", "status", "audit", "upkeep"], "success"
        ),
        "encode": "skipped",
    }
    assert run.state == "success"
    assert all(project.store.get_many(USERS))


def test_the_status_dag_names_the_live_version_and_turns_red_when_redis_is_emptied(project, api):
    green = api.run("longhist_status")
    assert green.state == "success"
    assert f"The live version is {project.store.live_version()}: 100.0% of users" in green["status"].log.read_text()
    project.redis.flushall()
    red = api.run("longhist_status")
    project.run("publish")
    assert red.state == "failed"
    assert "longhist publish" in red["status"].error


def test_a_burst_of_clicks_makes_one_run(project, api):
    before = project.vectors(USERS)
    for user in [*USERS[:5], "puid:stranger"] * 20:
        project.store.notify_click(user)
    [started] = eventually(lambda: api.runs("longhist_click"))
    run = api.wait("longhist_click", started["dag_run_id"])
    assert (run.state, [task.task for task in run.tasks if task.tries]) == ("success", ["refresh"])
    after = project.vectors(USERS)
    assert [user for user in USERS if after[user].cutoff > before[user].cutoff] == USERS[:5]
    assert project.run("status")["pending_clicks"] == 0
    assert len(api.runs("longhist_click")) == 1


def test_a_user_forgotten_through_the_form_is_gone_and_in_no_log(project, stack, api):
    project.log("private.csv", [event("private-person", 1)])
    project.run("refresh")
    assert project.store.get("puid:private-person")
    run = api.run("longhist_forget", {"users": ["puid:private-person"]})
    assert (run.state, run["forget"].report["forgotten"]) == ("success", 1)
    assert project.store.get("puid:private-person") is None
    assert not [log for log in stack.airflow.home.rglob("*.log") if b"private-person" in log.read_bytes()]


def test_airflow_refuses_a_form_with_a_wrong_value(api):
    with pytest.raises(UsageError, match="model_version"):
        api.trigger("longhist_promote", {"model_version": "$(id)"})


@pytest.mark.slow
def test_a_version_is_promoted_rolled_back_and_retired_from_forms(project, api):
    old, new = project.store.live_version(), project.new_model()
    refused = api.run("longhist_promote", {"model_version": new})
    assert (refused["check"].state, refused["plan"].state) == ("failed", "upstream_failed")
    assert "untrained" in refused["check"].error

    promoted = api.run("longhist_promote", {"model_version": new, "force": True})
    assert total(promoted, "encoded") >= len(USERS)
    assert (promoted["promote"].report["encoded"], project.store.live_version()) == (0, new)
    rollback = api.run("longhist_rollback")
    assert (rollback.state, rollback["check"].report["live"]) == ("success", old)
    assert (project.store.live_version(), project.warehouse.rollout.state().beside) == (old, set())
    assert api.run("longhist_retire", {"model_version": new})["retire"].report["served"] == [old]


@pytest.mark.slow
def test_a_corrected_file_is_rehearsed_and_then_backfilled(project, api):
    project.log("corrected.csv", [event("corrected", 20, "wrong")])
    project.run("refresh")
    before = project.store.get("puid:corrected")
    project.log("corrected.csv", [event("corrected", 20, "right")])
    days = dict.fromkeys(["from", "to"], day(20)[:10])

    rehearsal = api.run("longhist_backfill", days | {"dry_run": True})
    assert rehearsal.state == "success"
    assert [task for task, state in states(rehearsal).items() if state != "skipped"] == ["backfill"]
    assert project.items("puid:corrected") == ["wrong"]

    run = api.run("longhist_backfill", days)
    assert (run.state, total(run, "encoded"), project.items("puid:corrected")) == ("success", 1, ["right"])
    assert (project.store.get("puid:corrected").vector != before.vector).any()


@pytest.mark.slow
def test_a_backfill_with_its_days_reversed_is_red_and_refreshes_nobody(api):
    run = api.run("longhist_backfill", {"from": day(2)[:10], "to": day(1)[:10]})
    assert (run.state, run["backfill"].state) == ("failed", "failed")
    assert "success" not in states(run).values()


@pytest.mark.slow
def test_clearing_an_old_shard_beside_a_live_run_moves_nothing_back(project, api):
    project.log("old.csv", [event("changing", 30, "first")])
    old = api.trigger("longhist_weekly")
    assert api.wait("longhist_weekly", old).state == "success"
    stale = project.store.get("puid:changing")

    project.log("live.csv", [event("changing", 31, "second", clicked=1)])
    project.run("refresh", "--full")
    project.log("later.csv", [event("latecomer", 32)])
    live = api.trigger("longhist_daily")
    clear = {"dag_run_id": old, "task_ids": ["encode", "publish"], "dry_run": False, "only_failed": False}
    assert api.call("POST", "/dags/longhist_weekly/clearTaskInstances", json=clear)["total_entries"] == 3
    assert [api.wait("longhist_weekly", old).state, api.wait("longhist_daily", live).state] == ["success"] * 2

    found = project.store.get("puid:changing")
    assert (found.last_event_at.isoformat(), found.cutoff > stale.cutoff) == (day(31), True)
    assert project.store.get("puid:latecomer")
    project.run("audit", "--users", 100)


@pytest.mark.slow
def test_airflows_own_backfill_beside_a_live_run_ends_as_one_clean_run(tmp_path, redis_url, spark):
    project = Project(tmp_path, redis_url)
    project.configure(more="[airflow]\nretries = 0")
    project.serve()
    project.log("log.csv", crowd(len(USERS)))
    started = datetime.now(UTC)
    with local_stack(load_config(project.file), scheduled=True) as stack:
        api = stack.airflow.api
        api.unpause("longhist_daily")
        api.call("POST", "/backfills", json={"dag_id": "longhist_daily", "from_date": day(1), "to_date": day(3)})
        api.run("longhist_daily")
        kinds = [run["run_type"] for run in api.runs("longhist_daily")]
        runs = [api.wait("longhist_daily", run["dag_run_id"]) for run in api.runs("longhist_daily")]
    assert kinds.count("backfill") >= 2, kinds
    assert "manual" in kinds
    assert not any(run.failures for run in runs)
    assert sum(map(len, project.timelines().values())) == 5 * len(USERS)
    assert all(found.cutoff >= started - timedelta(days=2) for found in project.store.get_many(USERS))
    project.run("audit", "--users", 100)

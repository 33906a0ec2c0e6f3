import json
import subprocess
import sys
from datetime import timedelta

import pytest
from airflow.sdk import Asset
from airflow.sdk.exceptions import ParamValidationError
from airflow.serialization.serialized_objects import DagSerialization

from longhist.dags import build_dags
from longhist.jobs.cli.local import DAGS
from longhist.jobs.errors import UsageError
from longhist.jobs.local.init import init

GPU_POOL = """
warehouse = "s3://bucket/longhist"
[airflow.kubernetes]
secrets = ["longhist"]
[airflow.kubernetes.gpu]
image = "longhist-cuda"
"""


def page_someone(context):
    pass


def serialized(dags):
    return json.dumps([DagSerialization.to_dict(dag) for dag in dags.values()], default=str)


def tasks(dags):
    return [task for dag in dags.values() for task in dag.tasks]


@pytest.mark.parametrize(("settings", "needed"), [("", set()), (GPU_POOL, {"kubernetes"})], ids=["processes", "pods"])
def test_the_dag_file_from_init_gives_every_dag_and_imports_nothing_heavy(tmp_path, write_config, settings, needed):
    write_config(settings)
    init(tmp_path)
    script = """
import json, runpy, sys
from airflow.dag_processing.dagbag import DagBag
bag = DagBag(sys.argv[1])
print(json.dumps([sorted(bag.dags), bag.import_errors, sorted({name.split(".")[0] for name in sys.modules})]))
"""
    parsed = subprocess.run([sys.executable, "-c", script, tmp_path / "dags"], capture_output=True, check=True)
    dag_ids, errors, modules = json.loads(parsed.stdout.splitlines()[-1])
    assert (dag_ids, errors) == (sorted(f"longhist_{name}" for name in DAGS), {})
    assert {"deltalake", "kubernetes", "numpy", "pyarrow", "pyspark", "redis", "torch"} & set(modules) == needed


def test_parsing_twice_gives_the_same_dags(write_config):
    """Otherwise Airflow stores a new version of each DAG every half minute."""
    config = write_config(GPU_POOL)
    first, second = build_dags(config), build_dags(config)
    assert serialized(first) == serialized(second)


def test_every_task_has_a_timeout_and_all_but_click_refreshes_are_retried(write_config):
    dags = build_dags(write_config('[airflow]\nretries = 5\ntimeouts = { encode = "90m" }'))
    assert [task.task_id for task in tasks(dags) if not task.execution_timeout] == ["backlog"]  # which runs nothing
    assert dags["longhist_daily"].get_task("encode").execution_timeout == timedelta(minutes=90)
    assert {task.dag_id for task in tasks(dags) if task.retries != 5} == {"longhist_click"}


def test_every_dag_has_a_docs_panel_that_says_more_than_its_description(write_config):
    for dag in build_dags(write_config()).values():
        description, more = dag.doc_md.split("\n\n", 1)
        assert (description, bool(more)) == (dag.description, True)


def test_status_runs_every_hour_unless_nothing_is_scheduled(write_config):
    assert build_dags(write_config())["longhist_status"].schedule == "30 * * * *"
    unscheduled = build_dags(write_config(), scheduled=False)
    assert [name for name, dag in unscheduled.items() if dag.schedule] == ["longhist_click"]


def test_status_and_the_dags_that_only_people_start_are_not_paused(write_config):
    ready = {name for name, dag in build_dags(write_config("")).items() if dag.is_paused_upon_creation is False}
    by_hand = ("backfill", "promote", "rollback", "retire", "forget", "recover")
    assert ready == {f"longhist_{name}" for name in ("status", *by_hand)}


def test_two_names_share_no_dag_pool_or_asset(write_config):
    def names(name):
        dags = build_dags(write_config(f'name = "{name}"\n{GPU_POOL}clicks = true', f"{name}.toml"))
        [clicks] = dags[f"{name}_click"].schedule
        pools = {task.pool for task in tasks(dags)} - {"default_pool"}
        assert len(pools) == 2
        return {*dags, *pools, clicks.uri, clicks.watchers[0].trigger.name}

    assert not names("production") & names("staging")


@pytest.mark.parametrize(("setting", "pool"), [("", "default_pool"), ("clicks = true", "longhist_click_gpu")])
def test_click_refreshes_never_queue_for_the_gpus_of_a_weekly_refresh(write_config, setting, pool):
    dags = build_dags(write_config(f"{GPU_POOL}train_gpus = 4\n{setting}"))
    on_gpus = {(task.task_id, task.pool_slots) for task in tasks(dags) if task.pool == "longhist_gpu"}
    one_gpu = {(task, 1) for task in ("encode", "evaluate", "gate", "check", "promote")}
    assert on_gpus == one_gpu | {("train", 4), ("train_all_days", 4)}
    assert dags["longhist_click"].get_task("refresh").pool == pool


def test_default_args_reach_every_task(write_config):
    sys.modules["alerts"] = sys.modules[__name__]
    config = write_config(
        '[airflow.default_args]\nowner = "ads"\nmax_retry_delay = "1h"\non_failure_callback = "alerts.page_someone"'
    )
    for task in tasks(build_dags(config)):
        assert (task.owner, task.max_retry_delay) == ("ads", timedelta(hours=1))
        assert task.on_failure_callback == [page_someone]


def test_an_upstream_asset_can_be_the_daily_schedule(write_config):
    dags = build_dags(write_config('[airflow]\ndaily_asset = "logs_ready"\nretrain_schedule = false'))
    assert dags["longhist_daily"].schedule == [Asset.ref(name="logs_ready")]
    assert dags["longhist_retrain"].schedule is None


@pytest.mark.parametrize(("setting", "promotes"), [("false", False), ("true", True)])
def test_retraining_promotes_only_when_told_to(write_config, setting, promotes):
    retrain = build_dags(write_config(f"[airflow]\nauto_promote = {setting}"))["longhist_retrain"]
    assert retrain.has_task("promote") == promotes


def test_a_password_in_the_config_or_the_environment_is_in_no_stored_dag(write_config, monkeypatch):
    monkeypatch.setenv("LONGHIST_REDIS_URL", "redis://:hunter2@127.0.0.1:1/0")
    assert "hunter2" not in serialized(build_dags(write_config()))
    in_file = '[redis]\nurl = "redis://:hunter2@127.0.0.1:1/0"\n[spark.options]\n"spark.x.password" = "hunter2"'
    assert "hunter2" not in serialized(build_dags(write_config(in_file)))


@pytest.mark.parametrize(
    ("dag", "form"),
    [
        ("backfill", {"from": "2027-01-01"}),
        ("backfill", {"from": "2027-01-01", "to": "2027-02-30"}),
        ("backfill", {"from": "2027-01-01", "to": "2027-01-02", "dry_run": "no"}),
        ("backfill", {"from": "$(date)", "to": "2027-01-02"}),
        ("forget", {"users": "puid:42"}),
        ("promote", {}),
        ("promote", {"model_version": "--force"}),
        ("retire", {"model_version": "../v1"}),
    ],
)
def test_forms_refuse_what_the_command_could_not_take(write_config, dag, form):
    params = build_dags(write_config())[f"longhist_{dag}"].params
    with pytest.raises(ParamValidationError):  # noqa: PT012
        params.update(form)
        params.validate()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[airflow.default_args]\nemial = "x"', 'default_args.emial: unknown key. Did you mean "email"'),
        ('[airflow.default_args]\non_failure_callback = "no_such.alert"', "on_failure_callback: No module named"),
        ('[airflow.timeouts]\nencod = "1h"', 'Did you mean "encode"'),
        ('[airflow]\ndaily_asset = "a"\ndaily_schedule = "@daily"', "Set only one"),
        ('[airflow]\ndaily_schedule = "at three"', "airflow.daily_schedule"),
        ('[airflow]\nredis_connection = "a"\n[redis]\nurl = "redis://127.0.0.1:1"', "both name a Redis"),
        ("[airflow.kubernetes]", "no node pool"),
        (f'{GPU_POOL}memory = "32 GB"', "gpu.memory"),
        ('[airflow.kubernetes.gpu]\nimage = "x"', "pods cannot reach"),
        ('warehouse = "s3://b"\n[airflow.kubernetes.cpu]\nimage = "x"', "pods do not know where Redis is"),
        (f'{GPU_POOL}[redis]\nurl = "rediss://ranker:hunter2@127.0.0.1:1"', "cannot hold a URL with a password"),
        (f'{GPU_POOL}[redis]\nurl = "redis://127.0.0.1:1?password=hunter2"', "cannot hold a URL with a password"),
        (f'{GPU_POOL}[airflow.kubernetes.env]\nAWS_SECRET_ACCESS_KEY = "hunter2"', "cannot hold AWS_SECRET"),
        (f'{GPU_POOL}[spark.options]\n"spark.hadoop.fs.s3a.secret.key" = "hunter2"', "cannot hold spark.hadoop"),
    ],
)
def test_a_config_that_could_not_work_is_refused_while_parsing(write_config, text, message):
    with pytest.raises(UsageError, match=message) as refusal:
        build_dags(write_config(text))
    assert "hunter2" not in str(refusal.value)

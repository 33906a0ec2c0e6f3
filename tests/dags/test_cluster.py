"""The DAGs' pods and docker/, against a real kube-apiserver. No container runs: see tests/kubernetes_cluster.py."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
import redis
from kubernetes.client import ApiClient
from kubernetes_cluster import PODS, Node, expand, mounted_files, require
from packaging.requirements import Requirement
from project import Project, crowd

from longhist.dags import build_dags
from longhist.dags.tasks.declare import command
from longhist.dags.tasks.pod_spec import pod_spec
from longhist.featurestore import VectorStore
from longhist.jobs.cli import main
from longhist.jobs.config import load_config
from longhist.jobs.config.airflow import TIMEOUTS
from longhist.jobs.local.child_process import LONGHIST
from longhist.jobs.local.servers import local_redis
from longhist.jobs.local.stack import local_stack
from longhist.jobs.simulation import simulate

ROOT = Path(__file__).parents[2]
PASSWORD = "correct-horse-battery"
SETTINGS = """
[model]
size = "tiny"
finetune_epochs = 1
[redis]
publish_shards = 2
[encode]
shards = 2
[airflow]
auto_promote = true
retry_delay = "1s"
"""
CLUSTER = """
[airflow.kubernetes]
secrets = ["longhist"]
volume = {{ claim = "longhist", path = "{folder}" }}
env = {{ OMP_NUM_THREADS = "1" }}
[airflow.kubernetes.cpu]
image = "cpu"
[airflow.kubernetes.gpu]
image = "cuda"
node_selector = {{ pool = "h100" }}
"""


def pod(config_file, *arguments):
    config = load_config(config_file)
    operator = command(config, arguments[0], pod_template_dict=pod_spec(config, arguments))
    return ApiClient().sanitize_for_serialization(operator.build_pod_request_obj(dry_run=True))


@pytest.fixture
def config_file(tmp_path, write_config):
    return write_config(CLUSTER.format(folder=tmp_path) + "train_gpus = 4")


@pytest.fixture(scope="module")
def cuda_image(tmp_path_factory):
    """The programs of an environment that holds only the packages that the CUDA image installs."""
    extras = re.search(r"/src\[(.+)\]", (ROOT / "docker" / "cuda.Dockerfile").read_text())[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, seen = [Requirement(f"longhist[{extras}]")], set()
    while wanted:
        requirement = wanted.pop()
        for extra in {"", *requirement.extras} - {extra for name, extra in seen if name == requirement.name}:
            seen.add((requirement.name, extra))
            if requirement.name == "longhist":
                needs = project["optional-dependencies"][extra] if extra else project["dependencies"]
            else:
                needs = metadata.requires(requirement.name) or []
            wanted += [n for n in map(Requirement, needs) if not n.marker or n.marker.evaluate({"extra": extra})]

    folder = tmp_path_factory.mktemp("cuda-image")
    venv.create(folder, symlinks=True)
    here = sysconfig.get_path("purelib")
    [there] = folder.glob("lib/python*/site-packages")
    installed = (metadata.distributions(name=name, path=[here]) for name, _ in seen)
    for top in {file.parts[0] for found in installed for dist in found for file in dist.files} - {"..", "__pycache__"}:
        (there / top).symlink_to(Path(here, top))
    (folder / "bin" / "longhist").write_text(f"#!{folder}/bin/python\nfrom longhist.jobs.cli import main\nmain()")
    (folder / "bin" / "longhist").chmod(0o755)
    assert not {"airflow", "pyspark"} & {path.name for path in there.iterdir()}
    return folder / "bin"


def test_an_encode_shard_asks_for_one_gpu_and_insists_on_it(config_file):
    spec = pod(config_file, "encode", "--shard=0/2")["spec"]
    [container] = spec["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert container["command"] + container["args"] == ["longhist", "encode", "--device=cuda", "--shard=0/2"]
    assert spec["nodeSelector"] == {"pool": "h100"}
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert {"name": "shared-memory", "mountPath": "/dev/shm"} in container["volumeMounts"]


def test_training_takes_a_process_for_each_of_its_gpus(config_file):
    [container] = pod(config_file, "train")["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "4"
    assert container["command"][:3] == ["torchrun", "--standalone", "--nproc-per-node=4"]


def test_kubernetes_does_not_put_a_secret_into_an_argument(config_file):
    typed = "puid:$(LONGHIST_REDIS_URL)$$"
    [container] = pod(config_file, "forget", "--", typed)["spec"]["containers"]
    assert expand(container["args"][-1], {"LONGHIST_REDIS_URL": PASSWORD}) == typed
    assert "nvidia.com/gpu" not in container["resources"]["limits"]


@pytest.mark.slow
def test_the_api_server_accepts_every_pod_under_the_restricted_policy(cluster, config_file):
    tasks = [task for dag in build_dags(config_file).values() for task in dag.tasks if task.task_id != "backlog"]
    assert {getattr(task, "command", "encode") for task in tasks} == set(TIMEOUTS)
    strictly = {"dryRun": "All", "fieldValidation": "Strict"}
    for name in TIMEOUTS:
        answer = cluster.admin.post(PODS, json=pod(config_file, name), params=strictly)
        assert answer.is_success, answer.text
    config_file.write_text(config_file.read_text().replace("secrets =", "user_id = 12345\nsecrets ="))
    assert cluster.admin.post(PODS, json=pod(config_file, "ingest"), params=strictly).is_success
    as_root = pod(config_file, "encode")
    del as_root["spec"]["securityContext"]
    assert "PodSecurity" in cluster.admin.post(PODS, json=as_root, params=strictly).text


@pytest.mark.slow
def test_the_pods_of_serve_meet_the_restricted_policy_and_give_it_options_that_it_has(cluster):
    deployment = cluster.admin.get("/apis/apps/v1/namespaces/longhist/deployments/longhist-serve").json()
    spec = deployment["spec"]["template"]["spec"]
    answer = cluster.admin.post(PODS, json={"metadata": {"name": "serve"}, "spec": spec}, params={"dryRun": "All"})
    assert answer.is_success, answer.text
    [container] = spec["containers"]
    _, name, *options = container["args"]
    assert main.commands[name].make_context(name, options).params["port"] == container["ports"][0]["containerPort"]


@pytest.mark.slow
def test_spark_starts_in_a_pod_under_another_user_id(tmp_path, redis_url):
    as_user = ["unshare", "--user", "--map-user=12345", "--mount", "--keep-caps"]
    require("unshare")
    if subprocess.run([*as_user, "true"]).returncode:
        pytest.skip("needs user namespaces")
    project = Project(tmp_path / "project", redis_url)
    project.log("log.csv", crowd(3))
    project.configure(more=CLUSTER.format(folder=project.folder).replace("volume =", "user_id = 12345\nvolume ="))
    manifest = pod(project.file, "ingest", "--json")
    [container] = manifest["spec"]["containers"]
    mounts = []
    for number, (path, content) in enumerate(mounted_files(manifest).items()):
        (tmp_path / str(number)).write_text(content)
        mounts.append(shlex.join(["mount", "--bind", str(tmp_path / str(number)), path]))
    script = " && ".join([*mounts, shlex.join([*LONGHIST, *container["args"]])])
    environment = os.environ | {variable["name"]: variable["value"] for variable in container["env"]}
    done = subprocess.run([*as_user, "sh", "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["accepted"] == 15


@pytest.mark.slow
def test_a_pod_that_was_promised_a_gpu_fails_without_one(project, cuda_image):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this machine has a GPU")
    project.log("log.csv", crowd(3))
    project.load()
    version = project.new_model()
    project.configure(more=CLUSTER.format(folder=project.folder))
    plan = project.run("plan", "--full", "--model", version)["plan"]
    for arguments in (["encode", f"--plan={plan}", "--shard=0/1"], ["train"]):
        [container] = pod(project.file, *arguments)["spec"]["containers"]
        environment = {variable["name"]: variable["value"] for variable in container["env"]} | {"PATH": str(cuda_image)}
        done = subprocess.run(container["command"] + container["args"], env=environment, capture_output=True, text=True)
        assert done.returncode, arguments
        assert re.search("GPU|CUDA", done.stderr), done.stderr
        assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_pods_take_logs_to_redis_through_a_preemption_and_show_no_secret(tmp_path, cluster, cuda_image, monkeypatch):
    made = simulate(tmp_path, users=400, days=14, mean_events=150, file_format="parquet")
    config_file = tmp_path / "longhist.toml"
    config_file.write_text(f'{made.config}\n{SETTINGS}\n{CLUSTER.format(folder=tmp_path)}device = "cpu"')
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", cluster.airflow_connection())
    images = {"cuda": cuda_image, "cpu": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    with local_redis(tmp_path) as open_url, Node(cluster, images) as node:
        redis.Redis.from_url(open_url).config_set("requirepass", PASSWORD)
        url = open_url.replace("//", f"//:{PASSWORD}@")
        secret = {"metadata": {"name": "longhist"}, "stringData": {"LONGHIST_REDIS_URL": url}}
        cluster.admin.post("/api/v1/namespaces/longhist/secrets", json=secret).raise_for_status()
        monkeypatch.setenv("LONGHIST_REDIS_URL", url)
        labels = {"task_id": "encode", "map_index": "1", "try_number": "1"}
        node.preempt = lambda pod: labels.items() <= pod["metadata"]["labels"].items()
        with local_stack(load_config(config_file)) as stack:
            retrain = stack.airflow.api.run("longhist_retrain")
        assert not retrain.failures
        found = VectorStore.from_url(url, timeout=10).get_many(f"puid:{number}" for number in range(1, 401))

    assert (retrain["encode[0]"].tries, retrain["encode[1]"].tries) == (1, 2)
    assert all(retrain[f"publish[{shard}]"].report["written"] for shard in (0, 1))
    assert retrain["promote"].report["written"] == 0
    assert retrain["promote"].report["findings"] == retrain["check"].report["findings"]
    assert {vector.model_version for vector in found if vector} == {retrain["train_all_days"].report["model_version"]}
    on_cuda = {pod["spec"]["containers"][0]["args"][0] for pod in node.pods if pod["spec"].get("nodeSelector")}
    assert on_cuda == {"encode", "evaluate", "promote", "train"}
    assert not cluster.admin.get(PODS).json()["items"]
    assert PASSWORD not in json.dumps(node.pods)
    assert not [
        file for file in stack.airflow.home.rglob("*.*") if file.is_file() and PASSWORD.encode() in file.read_bytes()
    ]


@pytest.mark.slow
def test_a_click_backlog_is_handed_to_deferred_shards_on_the_gpu_pool(tmp_path, cluster, write_config, monkeypatch):
    """The images hold a script that reports a backlog, which a real command would need a minute of work for."""
    report = {"backlog": 5000, "plan": "p", "shards": ["1/2"]}
    (tmp_path / "longhist").write_text(f"#!/bin/sh\necho '{json.dumps(report)}'")
    (tmp_path / "longhist").chmod(0o755)
    pools = CLUSTER.format(folder=tmp_path).replace('secrets = ["longhist"]', "")
    config = load_config(write_config(pools.replace("OMP_NUM_THREADS", "LONGHIST_REDIS_URL")))
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", cluster.airflow_connection())
    with Node(cluster, {"cpu": tmp_path, "cuda": tmp_path}) as node, local_stack(config, own_redis=True) as stack:
        run = stack.airflow.api.run("longhist_click")
    assert not run.failures
    assert [(pod["spec"]["containers"][0]["args"], pod["spec"].get("nodeSelector")) for pod in node.pods] == [
        (["refresh", "--json", "--clicks"], None),
        (["plan", "--json", "--clicks"], None),
        (["encode", "--device=cuda", "--json", "--plan=p", "--shard=1/2"], {"pool": "h100"}),
    ]
    assert list(stack.airflow.home.glob("logs/*/*/task_id=encode/*/*.trigger.*"))


@pytest.mark.slow
def test_the_compose_file_is_valid_and_its_ports_are_on_loopback(tmp_path):
    require("docker-compose")
    environment = os.environ | {"LONGHIST_PROJECT": str(tmp_path), "POSTGRES_PASSWORD": PASSWORD}
    check = ["docker-compose", "--file", ROOT / "docker" / "compose.yaml", "--profile=serve", "config", "--format=json"]
    services = json.loads(subprocess.run(check, env=environment, capture_output=True, check=True).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    _, name, *options = services["serve"]["command"]
    assert main.commands[name].make_context(name, options).params["port"] == services["serve"]["ports"][0]["target"]

"""The same commands with logs and warehouse on an S3 server, and Spark on a standalone master with two workers."""

import contextlib
import json
import os
import re
import select
import shutil
import socket
import socketserver
import sys
import threading
from pathlib import Path

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest
from deltalake import write_deltalake
from processes import eventually
from project import Project, assert_same_vectors, crowd, day, event
from pyarrow import fs

from longhist.jobs.local.servers import HOST, free_port, is_listening, serve

pytestmark = pytest.mark.slow

SECRET = "s3-secret-9f2"
USERS = [f"puid:u{number}" for number in range(60)]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The environment that names it."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on the PATH")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{grpc}": free_port() for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")
    }
    flags = {"ip": HOST, "ip.bind": HOST, "dir": folder, "s3.config": folder / "s3.json", "s3.port.iceberg": 0} | ports
    flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 30}
    with serve("weed", ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())], folder):
        eventually(lambda: is_listening(ports["s3.port"]))
        yield {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextlib.contextmanager
def standalone_spark(folder):
    """Gives the master's URL, and the folders that its workers work in. They have no keys of their own."""
    home, port, ui = Path(pyspark.__file__).parent, free_port(), free_port()
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    env |= {"SPARK_HOME": str(home), "SPARK_LOCAL_IP": HOST, "PYSPARK_PYTHON": sys.executable}
    env |= {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
    start, url = [str(home / "bin/spark-class")], f"spark://{HOST}:{port}"
    work = [folder / f"worker-{number}" for number in range(2)]
    with contextlib.ExitStack() as servers:
        master = ["org.apache.spark.deploy.master.Master", "--host", HOST, "--port", str(port), "--webui-port", str(ui)]
        servers.enter_context(serve("master", start + master, folder, env))
        eventually(lambda: is_listening(ui))
        for each in work:
            worker = ["org.apache.spark.deploy.worker.Worker", url, "--host", HOST, "--webui-port", str(free_port())]
            servers.enter_context(
                serve(each.name, [*start, *worker, "-c", "1", "-m", "1g", "-d", str(each)], folder, env)
            )
        eventually(
            lambda: re.search(r'"aliveworkers"\s*:\s*2', httpx.get(f"http://{HOST}:{ui}/json/", timeout=240).text)
        )
        yield url, work


def test_s3_and_a_standalone_cluster_give_the_same_vectors_as_a_laptop(project, s3, tmp_path, monkeypatch):
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    rows = crowd(len(USERS))
    project.log("1.csv", rows[:100])
    project.log("2.csv", rows[100:200])
    project.log("3.csv", rows[200:])
    project.load()
    version = project.serve("--cutoff", day(9))
    project.run("forget", USERS[0])

    bucket = fs.S3FileSystem(endpoint_override=s3["AWS_ENDPOINT_URL"], region="us-east-1", allow_bucket_creation=True)
    bucket.create_dir("ads")
    for name in ("1.csv", "2.csv"):
        fs.copy_files(str(project.folder / "logs" / name), f"ads/logs/{name}", destination_filesystem=bucket)
    bucket.create_dir(f"ads/warehouse/models/{version}")
    fs.copy_files(
        str(project.warehouse.models.folder(version)), f"ads/warehouse/models/{version}", destination_filesystem=bucket
    )
    write_deltalake("s3://ads/table", pa.Table.from_pylist(rows[200:]), storage_options={"allow_http": "true"})

    remote = Project(tmp_path / "remote", project.redis_url)

    def run(*arguments):
        process = remote.spawn(*arguments, "--json", SPARK_LOCAL_IP=HOST)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        assert SECRET not in output + errors
        return json.loads(output)

    def configure(spark=""):
        sources = '[sources.log]\npath = "s3://ads/logs/*.csv"\n[sources.table]\npath = "s3://ads/table"'
        more = f'[storage]\nvacuum_after = "0s"\n[encode]\nshards = 2\n{spark}'
        remote.configure(sources, top='name = "remote"\nwarehouse = "s3://ads/warehouse"', more=more)

    with standalone_spark(tmp_path) as (master, work):
        options = '{ "spark.executor.memory" = "1g", "spark.ui.enabled" = false, "spark.driver.host" = "127.0.0.1" }'
        configure(f'[spark]\nmaster = "{master}"\noptions = {options}')
        assert run("ingest")["accepted"] == len(rows)
        assert run("merge")["rows"] == len(rows)
        assert all(list(each.glob("app-*")) for each in work)
        run("forget", USERS[0])
        planned = run("plan", "--model", version, "--cutoff", day(9))
        for shard in planned["shards"]:
            run("encode", "--plan", planned["plan"], "--shard", shard)
        assert run("promote", version, "--force", "--cutoff", day(9))["encoded"] == 0
        assert run("upkeep")["files_deleted"] > 0
        assert not [file for file in tmp_path.glob("worker-*/**/std*") if SECRET in file.read_text()]
    assert_same_vectors(remote.vectors(USERS), project.vectors(USERS))

    configure()
    with bucket.open_output_stream("ads/logs/4.csv") as late:
        project.log("4.csv", [event("u1", 0)])
        late.write((project.folder / "logs/4.csv").read_bytes())
    assert run("refresh")["encoded"] == 1
    assert run("status")["models"][version]["coverage"] == 1
    assert run("train", "--untrained")["model_version"] in [model["model_version"] for model in run("models")["models"]]
    assert not (remote.folder / "warehouse").exists()


@contextlib.contextmanager
def recording_proxy(port):
    """Passes connections on to `port`. Gives its own port, and all that clients have sent."""
    sent = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((HOST, port)) as server:
                while data := (source := select.select([self.request, server], [], [])[0][0]).recv(1 << 16):
                    if source is server:
                        self.request.sendall(data)
                    else:
                        sent.extend(data)
                        server.sendall(data)

    with socketserver.ThreadingTCPServer((HOST, 0), Relay) as proxy:
        proxy.daemon_threads, proxy.block_on_close = True, False
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy.server_address[1], sent
        proxy.shutdown()


def test_predictions_reach_s3_without_the_copy_that_it_limits_to_5_gb(project, s3, monkeypatch):
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    project.log("1.csv", crowd(10))
    project.load()
    bucket = fs.S3FileSystem(endpoint_override=s3["AWS_ENDPOINT_URL"], region="us-east-1", allow_bucket_creation=True)
    bucket.create_dir("predictions")
    arguments = ["--model", project.new_model(), "--from", day(0), "--out", "s3://predictions/all.parquet"]
    with recording_proxy(int(s3["AWS_ENDPOINT_URL"].rpartition(":")[2])) as (port, sent):
        process = project.spawn("predict", *arguments, AWS_ENDPOINT_URL=f"http://{HOST}:{port}")
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert (b"PUT /predictions/all.parquet" in sent, b"x-amz-copy-source" in sent.lower()) == (True, False)
    assert len(pq.read_table("predictions/all.parquet", filesystem=bucket)) == 50

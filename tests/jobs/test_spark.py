"""The jobs that small data spares a JVM, run on Spark: in this process's, and through a Spark Connect server."""

import json
import os
import sys
from pathlib import Path

import pyspark
import pytest
from processes import eventually
from project import Project, assert_same_vectors, crowd, day, event

from longhist.jobs.local.servers import HOST, free_port, is_listening, serve

USERS = [f"puid:u{number}" for number in range(30)]


def two_days(project, version, run):
    """`run` runs the commands that may use Spark."""
    project.log("1.csv", crowd(len(USERS), days=2))
    assert run("ingest")["accepted"] == run("merge")["rows"] == 150
    project.run("promote", version, "--force", "--cutoff", day(2))
    project.log("2.csv", [event("u1", 3, clicked=1)])
    assert run("ingest")["accepted"] == run("merge")["rows"] == 1
    project.run("forget", USERS[0])
    planned = run("plan", "--cutoff", day(4))
    assert (planned["due"], planned["unchanged"]) == (1, len(USERS) - 2)
    project.run("encode", "--plan", planned["plan"])
    assert run("upkeep")["rows_dropped"] > 0
    project.run("publish")


def assert_as_in_threads(project, other, run):
    version = project.new_model()
    other.warehouse.models.add(project.warehouse.models.folder(version))
    two_days(project, version, project.run)
    two_days(other, version, run)
    assert other.timelines() == project.timelines()
    assert_same_vectors(other.vectors(USERS), project.vectors(USERS))


def test_large_jobs_run_on_spark_and_end_as_small_ones_do(project, spark, tmp_path, monkeypatch):
    large = Project(tmp_path / "large", project.redis_url)
    large.configure(top='name = "large"', more="[storage]\nbuckets = 2")

    def run(command, *arguments):
        spark.sparkContext.setJobGroup(command, "")
        with monkeypatch.context() as patch:
            patch.setattr("longhist.jobs.ingest.spark.SMALL_JOB_BYTES", 0)
            report = large.run(command, *arguments)
        assert spark.sparkContext.statusTracker().getJobIdsForGroup(command)
        return report

    assert_as_in_threads(project, large, run)


@pytest.mark.slow
def test_jobs_run_through_spark_connect_with_no_java_of_their_own(project, tmp_path):
    home, port = Path(pyspark.__file__).parent, free_port()
    options = {"connect.grpc.binding.address": HOST, "connect.grpc.binding.port": port, "ui.enabled": "false"}
    server = [str(home / "bin/spark-submit"), "--master", "local[1]"]
    server += [part for name, value in options.items() for part in ("--conf", f"spark.{name}={value}")]
    server += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    env = os.environ | {"SPARK_HOME": str(home), "SPARK_LOCAL_IP": HOST, "PYSPARK_PYTHON": sys.executable}
    remote = Project(tmp_path / "remote", project.redis_url)
    remote.configure(top='name = "remote"', more=f'[spark]\nmaster = "sc://{HOST}:{port}"')

    def run(*arguments):
        process = remote.spawn(*arguments, "--json", JAVA_HOME=str(tmp_path))
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        assert "Connecting to Spark" in errors
        return json.loads(output)

    with serve("connect", server, tmp_path, env):
        eventually(lambda: is_listening(port), seconds=600)
        assert_as_in_threads(project, remote, run)

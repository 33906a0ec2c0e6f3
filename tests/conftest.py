import socket
import subprocess
import time

import pytest
import redis
from hypothesis import HealthCheck, settings
from project import Project

from longhist.jobs.config import load_config
from longhist.jobs.spark import Spark

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(arguments, cwd=tmp_path_factory.mktemp("redis"), stdout=subprocess.DEVNULL) as server:
        while subprocess.run(["redis-cli", "-p", str(port), "ping"], capture_output=True).returncode:
            time.sleep(0.05)
        yield f"redis://127.0.0.1:{port}/0"
        server.kill()


@pytest.fixture
def redis_url(redis_server):
    """The address of an empty Redis."""
    redis.Redis.from_url(redis_server).flushall()
    return redis_server


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """One JVM for all the commands that tests run in this process."""
    file = tmp_path_factory.mktemp("spark") / "longhist.toml"
    file.write_text('[surfaces]\nfeed = "ads"\n')
    with Spark(load_config(file)) as shared:
        yield shared.session


@pytest.fixture
def project(tmp_path, redis_url, spark):
    return Project(tmp_path / "project", redis_url)

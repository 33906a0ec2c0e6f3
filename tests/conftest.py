import pytest
import redis
from hypothesis import HealthCheck, settings
from project import Project
from redis_servers import Server

from longhist.jobs.config import load_config
from longhist.jobs.ingest.spark import Spark

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("redis"))
    yield server.url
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

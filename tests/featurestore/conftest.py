import pytest
import redis
from published import serving
from redis_servers import Server

from longhist.featurestore import VectorStore


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts a Redis of the test's own, with these lines of config."""
    folder, servers = tmp_path_factory.mktemp("servers"), []

    def start_server(*settings, **options):
        servers.append(Server(folder, *settings, **options))
        return servers[-1]

    yield start_server
    for server in servers:
        server.kill()


@pytest.fixture
def raw(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def writer(redis_url):
    with serving(redis_url) as writer:
        yield writer


@pytest.fixture
def store(redis_url):
    with VectorStore.from_url(redis_url, timeout=10) as store:
        yield store

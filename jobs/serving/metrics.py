"""What /metrics shows. Counts are kept in files that all the workers share."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from longhist.jobs.serving.live import Versions

BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)

REQUEST_SECONDS = Histogram(
    "longhist_serve_request_seconds", "Requests, and the time they took.", ["path", "status"], buckets=BUCKETS
)
SCORED = Counter("longhist_serve_scored", "Requests that were scored.", ["model_version"])
UNAVAILABLE = Counter("longhist_serve_unavailable", "Requests scored without what Redis could not give.", ["input"])
for _input in ("vector", "recent_events"):
    UNAVAILABLE.labels(_input)  # from zero, or `increase` would miss the first outage


class _VersionsCollector(Collector):
    def __init__(self, versions: Versions) -> None:
        self._versions = versions

    def collect(self) -> list[GaugeMetricFamily]:
        live = GaugeMetricFamily(
            "longhist_serve_live", "1 for the live version, 0 for other loaded ones.", labels=["model_version"]
        )
        for version, loaded in self._versions.served.items():
            live.add_metric([version], loaded is self._versions.live)
        problems = len(self._versions.problems)
        return [live, GaugeMetricFamily("longhist_serve_problems", "Failures to follow the rollout.", problems)]


def exposition(versions: Versions) -> bytes:
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    registry.register(_VersionsCollector(versions))
    return generate_latest(registry)

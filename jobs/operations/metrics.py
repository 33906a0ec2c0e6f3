"""The status report in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from longhist.jobs.operations.status import StatusReport


@dataclass(frozen=True)
class Metrics:
    name: str
    status: StatusReport

    @property
    def failures(self) -> list[str]:
        return self.status.failures

    def __str__(self) -> str:
        fields = asdict(self.status)
        sources, models = fields.pop("sources"), fields.pop("models")
        groups: list[tuple[str, dict[str, str], Mapping[str, object]]] = [("longhist", {}, fields)]
        groups += [("longhist_source", {"source": name}, source) for name, source in sources.items()]
        groups += [("longhist_model", {"model_version": version}, model) for version, model in models.items()]

        registry, gauges = CollectorRegistry(), dict[str, Gauge]()
        for prefix, labels, group in groups:
            for field, suffix, value in _numbers(group):
                if (metric := f"{prefix}_{suffix}") not in gauges:
                    about = f"{field}, as `longhist status` reports it"
                    gauges[metric] = Gauge(metric, about, ["name", *labels], registry=registry)
                gauges[metric].labels(name=self.name, **labels).set(value)
        return generate_latest(registry).decode().rstrip("\n")


def _numbers(fields: Mapping[str, object]) -> Iterator[tuple[str, str, float]]:
    """Each field, its metric's suffix and its value. A time becomes a Unix time, and a list its length."""
    for field, value in fields.items():
        if isinstance(value, datetime):
            yield field, f"{field.removesuffix('_at')}_timestamp_seconds", round(value.timestamp())
        elif isinstance(value, int | float | list):
            yield field, field, len(value) if isinstance(value, list) else value

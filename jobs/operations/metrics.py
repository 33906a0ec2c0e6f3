"""The status report in Prometheus's text format."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime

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
        samples = list(self._samples("longhist", fields))
        for prefix, label, rows in (
            ("longhist_source", "source", sources),
            ("longhist_model", "model_version", models),
        ):
            samples += [sample for key, row in rows.items() for sample in self._samples(prefix, row, **{label: key})]
        families: dict[str, list[str]] = {}
        for metric, rest in samples:
            families.setdefault(metric, [f"# TYPE {metric} gauge"]).append(metric + rest)
        return "\n".join(line for lines in families.values() for line in lines)

    def _samples(self, prefix: str, fields: dict[str, object], **labels: str) -> Iterator[tuple[str, str]]:
        """Every number is a gauge, every time a Unix time, and every list its length."""
        pairs = (
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in {"name": self.name, **labels}.items()
        )
        tags = f"{{{','.join(pairs)}}}"
        for field, value in fields.items():
            if isinstance(value, datetime):
                yield f"{prefix}_{field.removesuffix('_at')}_timestamp_seconds", f"{tags} {value.timestamp():.0f}"
            elif isinstance(value, int | float | list):
                yield f"{prefix}_{field}", f"{tags} {len(value) if isinstance(value, list) else +value}"

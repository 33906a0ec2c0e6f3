"""The quality gate's verdicts. A pass is stored, so that a version is measured against the live one only once."""

import json
from dataclasses import asdict, dataclass

from longhist.jobs import storage
from longhist.jobs.warehouse import Warehouse


@dataclass(frozen=True)
class Verdict:
    model_version: str
    live: str | None
    passes: bool
    findings: str

    def __str__(self) -> str:
        return f"It {'passes' if self.passes else 'does not pass'} the quality gate. {self.findings}"


def store(warehouse: Warehouse, verdict: Verdict) -> Verdict:
    storage.write_bytes(_file(warehouse, verdict.model_version, verdict.live), json.dumps(asdict(verdict)).encode())
    return verdict


def stored_pass(warehouse: Warehouse, version: str, live: str | None) -> Verdict | None:
    """A refusal does not stand: there may be more held-out days by now."""
    if not storage.exists(file := _file(warehouse, version, live)):
        return None
    verdict = Verdict(**json.loads(storage.read_bytes(file)))
    return verdict if verdict.passes else None


def _file(warehouse: Warehouse, version: str, live: str | None) -> str:
    return f"{warehouse.uri}/reports/{version}/{f'versus-{live}' if live else 'first-promotion'}.json"

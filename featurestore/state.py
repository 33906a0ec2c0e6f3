"""The state key: which warehouse owns the name, and which model versions are served. Each partition has a copy."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from longhist.featurestore.errors import DamagedRecordError
from longhist.featurestore.record import FORMAT, newer_format


@dataclass(frozen=True)
class Served:
    """What the writer checks a model version's records against."""

    lag: timedelta
    width: int


@dataclass(frozen=True)
class State:
    warehouse: str
    sequence: int
    served: Mapping[str, Served]
    live: str | None
    complete: frozenset[str] = frozenset()

    def to_json(self) -> str:
        # Lua writes numbers with 14 digits, so those that may have more are text.
        served = {
            version: {"lag": str(terms.lag // timedelta(microseconds=1)), "width": terms.width, "complete": False}
            for version, terms in self.served.items()
        }
        header = {"format": FORMAT, "warehouse": self.warehouse, "sequence": str(self.sequence)}
        return json.dumps(header | {"served": served, "live": self.live})


@functools.lru_cache(maxsize=64)
def parse_state(text: bytes) -> State:
    try:
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise newer_format("The state in Redis", fields["format"])
        versions = fields["served"].items()
        served = {name: Served(timedelta(microseconds=int(terms["lag"])), terms["width"]) for name, terms in versions}
        complete = frozenset(name for name, terms in versions if terms["complete"])
        return State(fields["warehouse"], int(fields["sequence"]), served, fields["live"], complete)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedRecordError("A state key in Redis is damaged. `longhist publish` overwrites it.") from None

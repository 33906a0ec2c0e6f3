"""`rollout`: which model versions are served and which is live, as the list of steps that led there."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

import pyarrow as pa

from longhist.jobs.warehouse.parquet import read_all
from longhist.jobs.warehouse.table import Table, columns
from longhist.model.inputs.history import TIME

Action = Literal["serve", "promote", "rollback", "retire"]

STEP_SCHEMA = pa.schema({"after": pa.int64(), "at": TIME, "action": pa.string(), "model_version": pa.string()})


@dataclass
class Rollout:
    sequence: int = 0  # the number of steps so far
    served: list[str] = field(default_factory=list)
    lineage: list[str] = field(default_factory=list)  # the live version last, and before it those to roll back to
    beside: set[str] = field(default_factory=set)  # served on request, and not made live since
    rolled_back: bool = False  # the live version became so by a rollback
    retired_at: dict[str, datetime] = field(default_factory=dict)

    @property
    def live(self) -> str | None:
        return self.lineage[-1] if self.lineage else None

    def apply(self, action: Action, version: str, at: datetime) -> None:
        self.sequence += 1
        self.beside.discard(version)
        if action == "retire":
            if version != self.live and version in self.served:
                self.served.remove(version)
                self.retired_at[version] = at
            return
        if version not in self.served:
            self.served.append(version)
            self.retired_at.pop(version, None)
        if action == "serve":
            self.beside.add(version)
            return
        self.rolled_back = action == "rollback"
        if self.rolled_back and version in self.lineage:
            del self.lineage[self.lineage.index(version) + 1 :]
        else:
            self.lineage = [*(earlier for earlier in self.lineage if earlier != version), version]


class RolloutTable:
    def __init__(self, warehouse: str) -> None:
        self.table = Table(f"{warehouse}/rollout", "kind", columns(STEP_SCHEMA, partition_by="kind"))

    def state(self) -> Rollout:
        steps = read_all(self.table.snapshot().files, STEP_SCHEMA)
        rollout = Rollout()
        for step in steps.sort_by([(name, "ascending") for name in STEP_SCHEMA.names]).to_pylist():
            rollout.apply(step["action"], step["model_version"], step["at"])
        return rollout

    def record(self, action: Action, version: str) -> Rollout:
        """Steps are ordered by how many came before them; the clock only breaks ties."""
        step = pa.table([[self.state().sequence], [datetime.now(UTC)], [action], [version]], schema=STEP_SCHEMA)
        self.table.commit(self.table.folder("step", STEP_SCHEMA).write([step]))
        return self.state()

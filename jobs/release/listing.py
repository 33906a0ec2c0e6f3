"""`models`: every model version, and whether it is served."""

from dataclasses import dataclass
from datetime import datetime

from longhist.jobs.warehouse import Warehouse
from longhist.model.manifest import Validation


@dataclass(frozen=True)
class ModelRow:
    model_version: str
    state: str
    created_at: datetime
    trained_until: datetime | None
    target_surface: str | None
    width: int
    validation: Validation | None

    def __str__(self) -> str:
        training = "untrained"
        if self.trained_until:
            training = f"trained on {self.target_surface or 'organic events'} until {self.trained_until:%F %R}"
        if self.validation:
            training += f"; {self.validation}"
        return f"{self.model_version}  {self.state:<8}  {self.width:>5} wide  {training}"


@dataclass(frozen=True)
class ModelsReport:
    live: str | None
    served: list[str]
    models: list[ModelRow]

    def __str__(self) -> str:
        return "\n".join(map(str, self.models)) or "No model versions yet. Make one with `longhist train`."


def models(warehouse: Warehouse) -> ModelsReport:
    rollout = warehouse.rollout.state()
    states = dict.fromkeys(rollout.retired_at, "retired") | dict.fromkeys(rollout.served, "served")
    rows = [
        ModelRow(
            model_version=manifest.model_version,
            state="live" if manifest.model_version == rollout.live else states.get(manifest.model_version, "new"),
            created_at=manifest.created_at,
            trained_until=manifest.trained_until,
            target_surface=manifest.target_surface,
            width=manifest.width,
            validation=manifest.validation,
        )
        for manifest in warehouse.models.all()
    ]
    return ModelsReport(rollout.live, rollout.served, rows)

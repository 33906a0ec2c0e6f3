"""The `[airflow]` table: when the DAGs run, and where their tasks do."""

from datetime import timedelta
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from longhist.jobs.config.section import Duration, Section, nearest

IMAGE_USER_ID = 50_000  # the user of both images, and of Airflow's own

TIMEOUTS = {
    **dict.fromkeys(["models", "publish", "retire", "status"], timedelta(hours=2)),
    **dict.fromkeys(["audit", "export", "forget", "ingest", "merge", "plan", "refresh"], timedelta(hours=6)),
    **dict.fromkeys(
        ["backfill", "encode", "evaluate", "promote", "recover", "rollback", "upkeep"], timedelta(hours=24)
    ),
    "train": timedelta(days=7),
}


def _absolute(path: str) -> str:
    if not PurePosixPath(path).is_absolute():
        raise ValueError(f'"{path}" is not an absolute path.')
    return path


Name = Annotated[str, Field(min_length=1)]
Quantity = Annotated[str, Field(pattern=r"^\d+(\.\d+)?(m|[kMGT]|[KMGT]i)?$", coerce_numbers_to_str=True)]
"""A Kubernetes quantity, such as "500m" or "32Gi"."""


class Toleration(Section):
    key: str | None = None
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str | None = None
    effect: Literal["NoExecute", "NoSchedule", "PreferNoSchedule"] | None = None


class Volume(Section):
    claim: Name
    path: Annotated[str, AfterValidator(_absolute)]


class NodePool(Section):
    """Some nodes, and the size of a pod on them."""

    image: Name
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()
    cpu: Quantity = "4"
    memory: Quantity = "16Gi"
    shared_memory: Quantity = "2Gi"


class GpuPool(NodePool):
    tolerations: tuple[Toleration, ...] = (Toleration(key="nvidia.com/gpu", operator="Exists", effect="NoSchedule"),)
    memory: Quantity = "32Gi"
    device: Literal["cuda", "cpu"] = "cuda"
    train_gpus: PositiveInt = 1
    clicks: bool = False


class KubernetesConfig(Section):
    """`gpu` takes the tasks that run a model in bulk, and `cpu` the others. With no pool, a task is a process."""

    gpu: GpuPool | None = None
    cpu: NodePool | None = None
    connection: Name = "kubernetes_default"
    namespace: Name = "longhist"
    service_account: Name = "longhist"
    user_id: PositiveInt = IMAGE_USER_ID
    volume: Volume | None = None
    secrets: tuple[Name, ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    image_pull_secrets: tuple[Name, ...] = ()
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    # Long enough for a GPU node to be added to its pool and pull the image.
    startup_timeout: Duration = timedelta(minutes=30)

    @model_validator(mode="after")
    def _has_nodes(self) -> Self:
        if self.gpu is None and self.cpu is None:
            raise ValueError("no node pool. Add [airflow.kubernetes.gpu], [airflow.kubernetes.cpu] or both.")
        return self


class AirflowConfig(Section):
    daily_schedule: Name | Literal[False] = "0 3 * * *"
    daily_asset: Name | None = None
    weekly_schedule: Name | Literal[False] = "0 6 * * 0"
    retrain_schedule: Name | Literal[False] = "0 9 1 * *"
    status_schedule: Name | Literal[False] = "30 * * * *"
    auto_promote: bool = False
    retries: NonNegativeInt = 3
    retry_delay: Duration = timedelta(minutes=1)
    timeouts: dict[str, Annotated[Duration, Field(gt=timedelta(0))]] = Field(default_factory=dict)
    default_args: dict[str, Any] = Field(default_factory=dict)
    command: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    # A process takes every core of its worker, so a second one beside it gains nothing.
    parallel_processes: PositiveInt = 1
    redis_connection: Name | None = None
    aws_connection: Name | None = None
    kubernetes: KubernetesConfig | None = None

    def timeout(self, command: str) -> timedelta:
        return self.timeouts.get(command, TIMEOUTS[command])

    @field_validator("command", mode="before")
    @classmethod
    def _one_program(cls, command: object) -> object:
        return [command] if isinstance(command, str) else command

    @field_validator("timeouts")
    @classmethod
    def _known_commands(cls, timeouts: dict[str, timedelta]) -> dict[str, timedelta]:
        for command in timeouts.keys() - TIMEOUTS:
            raise ValueError(f'no task runs "{command}". {nearest(command, TIMEOUTS)}')
        return timeouts

    @model_validator(mode="after")
    def _one_daily_schedule(self) -> Self:
        if self.daily_asset and "daily_schedule" in self.model_fields_set and self.daily_schedule:
            raise ValueError("daily_asset takes the place of daily_schedule. Set only one of them.")
        return self

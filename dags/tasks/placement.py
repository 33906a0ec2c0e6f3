"""Where each command runs, and what it queues for."""

import re
from pathlib import Path
from typing import Any, NoReturn

from longhist.jobs.config import Config
from longhist.jobs.config.airflow import GpuPool, NodePool
from longhist.jobs.errors import UsageError

# `promote` runs two models over the held-out days, to compare them.
GPU_COMMANDS = ("encode", "evaluate", "promote", "train")
URL_WITH_PASSWORD = re.compile(r"://[^\s/\"']*:[^\s\"']+@|[?&]\w*password=")
SECRET_NAME = re.compile(r"(password|secret|token|(secret|access|account|api)[._]?key)$", re.IGNORECASE)


def node_pool(config: Config, command: str) -> NodePool | None:
    """The nodes for this command's pod, or `None` for a process on the worker."""
    cluster = config.airflow.kubernetes
    if cluster is None:
        return None
    # A cold GPU node takes minutes, and a click refresh should take seconds.
    if cluster.gpu and (command in GPU_COMMANDS or (command == "refresh" and cluster.gpu.clicks)):
        return cluster.gpu
    return cluster.cpu


def gpu_count(nodes: GpuPool, command: str) -> int:
    return nodes.train_gpus if command == "train" else 1


def queueing(config: Config, command: str) -> dict[str, Any]:
    """Operator arguments. Pools do not pre-empt, so click refreshes never share one with the batch work."""
    nodes = node_pool(config, command)
    if isinstance(nodes, GpuPool):
        pool = "click_gpu" if command == "refresh" else "gpu"
        return {"pool": f"{config.name}_{pool}", "pool_slots": gpu_count(nodes, command)}
    if command == "encode":
        return {"max_active_tis_per_dag": config.airflow.parallel_processes}
    return {}


def check_pods(config: Config) -> None:
    """Refuse, while parsing, a config whose pods would show a secret or could not reach their data."""
    cluster = config.airflow.kubernetes
    if cluster is None:
        return

    def refuse(fault: str) -> NoReturn:
        raise UsageError(f"{config.file}: {fault}")

    secrets = list(filter(SECRET_NAME.search, [*config.spark.options, *cluster.env]))
    if URL_WITH_PASSWORD.search(config.file.read_text(encoding="utf-8-sig")):
        secrets.append("a URL with a password")
    if secrets:
        refuse(
            f"this file is copied into each pod's spec, so it cannot hold {secrets[0]}. "
            "Move that to a Kubernetes secret, and name the secret in airflow.kubernetes.secrets."
        )

    sources = config.sources.values() if cluster.cpu else ()
    for location in [config.warehouse, *(source.path for source in sources)]:
        if "://" not in location and not (cluster.volume and Path(location).is_relative_to(cluster.volume.path)):
            refuse(f"pods cannot reach {location}. Use a URI, or a path under airflow.kubernetes.volume.")

    if not (cluster.secrets or "LONGHIST_REDIS_URL" in cluster.env or "url" in config.redis.model_fields_set):
        refuse("pods do not know where Redis is. Name a secret with LONGHIST_REDIS_URL in airflow.kubernetes.secrets.")

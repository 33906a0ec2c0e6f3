"""A command as a Kubernetes pod."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.utils.container import get_container_status
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException

from longhist.dags.tasks.placement import gpu_count
from longhist.dags.tasks.process import LOG_ENVIRONMENT
from longhist.jobs.config import Config
from longhist.jobs.config.airflow import GpuPool, KubernetesConfig, NodePool


def run_pod(
    config: Config, nodes: NodePool, arguments: Sequence[str], context: Context, on_line: Callable[[str], str]
) -> int:
    operator = pod_operator(config, nodes, arguments, log_formatter=lambda _container, line: on_line(line))
    try:
        operator.execute_sync(context)
    except AirflowException:
        status = operator.remote_pod and get_container_status(operator.remote_pod, operator.base_container_name)
        if not (status and status.state and status.state.terminated and status.state.terminated.exit_code):
            raise
        return int(status.state.terminated.exit_code)
    return 0


def pod_operator(config: Config, nodes: NodePool, arguments: Sequence[str], **options: Any) -> KubernetesPodOperator:
    cluster = config.airflow.kubernetes
    assert cluster is not None
    return KubernetesPodOperator(
        task_id=arguments[0],
        name=re.sub(r"[^a-z0-9]+", "-", f"{config.name}-{arguments[0]}".lower()),
        kubernetes_conn_id=cluster.connection,
        namespace=cluster.namespace,
        labels={**cluster.labels, "app.kubernetes.io/name": "longhist"},
        pod_template_dict=_pod(config, cluster, nodes, arguments),
        startup_timeout_seconds=int(cluster.startup_timeout.total_seconds()),
        startup_check_interval_seconds=1,
        log_events_on_failure=True,
        # The arguments of `forget` are users' ids.
        log_pod_spec_on_failure=False,
        **options,
    )


def _pod(config: Config, cluster: KubernetesConfig, nodes: NodePool, arguments: Sequence[str]) -> dict[str, Any]:
    # The config travels with the pod and appears at the path it has here, so that the two can never disagree.
    config_path = str(config.file.parent.resolve() / config.file.name)
    config_item = {"path": "longhist.toml", "fieldRef": {"fieldPath": "metadata.annotations['longhist/config']"}}
    volumes: list[dict[str, Any]] = [
        {"name": "config", "downwardAPI": {"items": [config_item]}},
        {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": nodes.shared_memory}},
    ]
    mounts: list[dict[str, Any]] = [
        {"name": "config", "mountPath": config_path, "subPath": "longhist.toml", "readOnly": True},
        {"name": "shared-memory", "mountPath": "/dev/shm"},
    ]
    if cluster.volume:
        volumes.append({"name": "data", "persistentVolumeClaim": {"claimName": cluster.volume.claim}})
        mounts.insert(0, {"name": "data", "mountPath": cluster.volume.path})
    environment = {**LOG_ENVIRONMENT, **cluster.env, "LONGHIST_CONFIG": config_path}

    container = {
        "name": KubernetesPodOperator.BASE_CONTAINER_NAME,
        "image": nodes.image,
        **_work(nodes, arguments),
        "env": [{"name": name, "value": _literal(value)} for name, value in environment.items()],
        "envFrom": [{"secretRef": {"name": secret}} for secret in cluster.secrets],
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    annotations = {
        **cluster.annotations,
        "longhist/config": config.file.read_text(encoding="utf-8-sig"),
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    }
    spec = {
        "containers": [container],
        "volumes": volumes,
        "serviceAccountName": cluster.service_account,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": secret} for secret in cluster.image_pull_secrets],
        "nodeSelector": nodes.node_selector,
        "tolerations": [toleration.model_dump(exclude_none=True) for toleration in nodes.tolerations],
        # A pod whose worker has died still ends, and frees its GPU.
        "activeDeadlineSeconds": int((cluster.startup_timeout + config.airflow.timeout(arguments[0])).total_seconds()),
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": cluster.user_id,
            "fsGroup": cluster.user_id,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {"metadata": {"annotations": annotations}, "spec": spec}


def _work(nodes: NodePool, arguments: Sequence[str]) -> dict[str, Any]:
    """What the container runs, and on how much."""
    name, *rest = arguments
    program, limits = ["longhist"], {"memory": nodes.memory}
    if isinstance(nodes, GpuPool):
        # Named outright, so that a pod that was promised a GPU and finds none fails, and never crawls on the CPU.
        rest.insert(0, f"--device={nodes.device}")
        gpus = gpu_count(nodes, name)
        if nodes.device == "cuda":
            limits["nvidia.com/gpu"] = str(gpus)
        if gpus > 1:
            program = ["torchrun", "--standalone", f"--nproc-per-node={gpus}", "--module", "longhist.jobs.cli"]
    return {
        "command": program,
        "args": [name, *map(_literal, rest)],
        "resources": {"requests": {"cpu": nodes.cpu, "memory": nodes.memory}, "limits": limits},
    }


def _literal(text: str) -> str:
    """Kubernetes would replace `$(NAME)` with that variable, which may be a secret."""
    return text.replace("$", "$$")

"""The manifest of the pod that runs a command."""

from collections.abc import Sequence
from typing import Any

from longhist.dags.tasks.output import TASK_ENVIRONMENT
from longhist.dags.tasks.placement import gpu_count, node_pool
from longhist.jobs.config import Config
from longhist.jobs.config.airflow import IMAGE_USER_ID, GpuPool, NodePool

CONTAINER = "base"  # the one that KubernetesPodOperator watches


def pod_spec(config: Config, arguments: Sequence[str]) -> dict[str, Any]:
    cluster, nodes = config.airflow.kubernetes, node_pool(config, arguments[0])
    assert cluster is not None
    assert nodes is not None
    # Small files travel as annotations. The config is mounted at the path it has here, so the two cannot disagree.
    config_path = str(config.file.parent.resolve() / config.file.name)
    files = {"config": (config_path, config.file.read_text(encoding="utf-8-sig"))}
    environment = {**TASK_ENVIRONMENT, **cluster.env, "LONGHIST_CONFIG": config_path}
    if cluster.user_id != IMAGE_USER_ID:
        # Spark's Hadoop does not start for a user who has no name, and torch's compiler needs a home.
        files["passwd"] = ("/etc/passwd", f"longhist:x:{cluster.user_id}:0::/tmp:/usr/sbin/nologin\n")
        environment.setdefault("HOME", "/tmp")

    items = [{"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['longhist/{name}']"}} for name in files]
    volumes: list[dict[str, Any]] = [
        {"name": "files", "downwardAPI": {"items": items}},
        {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": nodes.shared_memory}},
    ]
    mounts: list[dict[str, Any]] = [
        *({"name": "files", "mountPath": path, "subPath": name, "readOnly": True} for name, (path, _) in files.items()),
        {"name": "shared-memory", "mountPath": "/dev/shm"},
    ]
    if cluster.volume:
        volumes.append({"name": "data", "persistentVolumeClaim": {"claimName": cluster.volume.claim}})
        mounts.insert(0, {"name": "data", "mountPath": cluster.volume.path})

    container = {
        "name": CONTAINER,
        "image": nodes.image,
        **_program_and_resources(nodes, arguments),
        "env": [{"name": name, "value": _literal(value)} for name, value in environment.items()],
        "envFrom": [{"secretRef": {"name": secret}} for secret in cluster.secrets],
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    annotations = {
        **cluster.annotations,
        **{f"longhist/{name}": content for name, (_, content) in files.items()},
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
        # The pod ends, and frees its GPU, even if Airflow loses track of it.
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


def _program_and_resources(nodes: NodePool, arguments: Sequence[str]) -> dict[str, Any]:
    name, *rest = arguments
    program, limits = ["longhist"], {"memory": nodes.memory}
    if isinstance(nodes, GpuPool):
        # Not "auto": a pod that finds no GPU should fail, not run slowly on the CPU.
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

"""A command as a Kubernetes pod. The triggerer waits for it, so it holds no worker while it runs."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import Context

from longhist.dags.tasks.command import Command
from longhist.dags.tasks.exceptions import AirflowException
from longhist.dags.tasks.output import Output
from longhist.dags.tasks.pod_spec import CONTAINER, pod_spec
from longhist.jobs.config import Config, load_config

LOG_INTERVAL_SECONDS = 60


class PodCommand(Command, KubernetesPodOperator):
    """The report is read from the pod's log just before the pod is deleted, whichever try started the pod."""

    _logged_until: datetime | None = None
    _ended: tuple[Output, int] | None = None
    _executing = False

    @staticmethod
    def arguments_for(config: Config, command: str) -> dict[str, Any]:
        """KubernetesPodOperator's own arguments. The pod's spec is made when the task runs."""
        cluster = config.airflow.kubernetes
        assert cluster is not None
        # A click refresh is short, and would lose seconds on its way through the triggerer and back.
        deferrable = command != "refresh"
        return {
            "name": re.sub(r"[^a-z0-9]+", "-", f"{config.name}-{command}".lower()),
            "kubernetes_conn_id": cluster.connection,
            "namespace": cluster.namespace,
            "labels": {**cluster.labels, "app.kubernetes.io/name": "longhist"},
            "deferrable": deferrable,
            "get_logs": deferrable,
            "logging_interval": LOG_INTERVAL_SECONDS,
            "startup_timeout_seconds": int(cluster.startup_timeout.total_seconds()),
            "startup_check_interval_seconds": 1,
            "log_events_on_failure": True,
            "log_pod_spec_on_failure": False,  # the arguments of `forget` are users' ids
            "do_xcom_push": False,  # to KubernetesPodOperator, True asks for a sidecar container
        }

    def execute(self, context: Context) -> Any:
        self.pod_template_dict = pod_spec(load_config(self.config_path), self.command_line(context))
        return self._conclude_after(lambda: KubernetesPodOperator.execute(self, context), context)

    def trigger_reentry(self, context: Context, event: dict[str, Any]) -> Any:
        # Older providers come back here to log a running pod's lines. A finished pod's are logged by `cleanup`.
        self._logged_until, self.get_logs = event.get("last_log_time"), event["status"] == "running"
        resume = super().trigger_reentry
        return self._conclude_after(lambda: resume(context, event), context)

    def get_or_create_pod(self, pod_request_obj: Any, context: Context) -> Any:
        """Take over the pod of an earlier try that has succeeded. Older providers would run the command again."""
        earlier = self.find_pod(pod_request_obj.metadata.namespace, context)
        if earlier and earlier.status.phase == "Succeeded":
            return earlier
        return super().get_or_create_pod(pod_request_obj, context)

    def cleanup(self, pod: Any, remote_pod: Any, *args: Any, **kwargs: Any) -> None:
        # If the log cannot be read, this raises and the pod stays, for the next try to read.
        if (exit_code := _exit_code(remote_pod)) is not None:
            self._ended = self._read_log(remote_pod), exit_code
        super().cleanup(pod, remote_pod, *args, **kwargs)

    def _conclude_after(self, step: Callable[[], object], context: Context) -> Any:
        if self._executing:  # `execute` found the pod finished, and called `trigger_reentry` itself
            return step()
        self._executing = True
        try:
            step()
        except AirflowException:
            if self._ended is None:
                raise
        if self._ended is None:
            raise AirflowException(f"The pod of longhist {self.command} was deleted before its report could be read.")
        self.do_xcom_push = True  # to Airflow, this asks for the return value to be pushed
        return self.conclude(context, *self._ended)

    def _read_log(self, pod: Any) -> Output:
        output = Output(self.log.log)
        lines = self.client.read_namespaced_pod_log(
            pod.metadata.name, pod.metadata.namespace, container=CONTAINER, timestamps=True, _preload_content=False
        )
        # The triggerer has logged the lines of the whole seconds before `_logged_until`.
        shown = self._logged_until and self._logged_until.replace(microsecond=0)
        for stamped in lines:
            time, _, line = stamped.decode(errors="replace").partition(" ")
            output.read(line, already_logged=bool(shown and datetime.fromisoformat(time) < shown))
        return output


def _exit_code(pod: Any) -> int | None:
    for status in (pod and pod.status and pod.status.container_statuses) or ():
        if status.name == CONTAINER and status.state.terminated:
            return int(status.state.terminated.exit_code)
    return None

"""Running DAGs through Airflow's REST API, as a person at its UI would."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.local.servers import START_SECONDS

log = logging.getLogger(__name__)

ENDED = ("success", "failed")
PAGE = 100


@dataclass(frozen=True)
class TaskRun:
    task: str
    state: str
    tries: int
    seconds: float
    report: dict[str, Any] | None
    error: str | None
    log: Path | None

    def __str__(self) -> str:
        fields = (self.report or {}).items()
        counts = [f"{name} {n:,}" for name, n in fields if type(n) is int and n and not name.endswith("_version")]
        ran = f"{self.seconds:>5.0f} s  {', '.join(counts)}" if self.tries else ""
        return f"{self.task:<16}{self.state:<9}{ran}".rstrip()


@dataclass(frozen=True)
class DagRun:
    dag: str
    state: str
    seconds: float
    tasks: list[TaskRun]

    @property
    def failures(self) -> list[str]:
        failed = [f"{task.task} failed: {task.error}\nIts log: {task.log}" for task in self.tasks if task.error]
        return [] if self.state == "success" else failed or [f"{self.dag} failed."]

    def __getitem__(self, task_id: str) -> TaskRun:
        return {task.task: task for task in self.tasks}[task_id]

    def __str__(self) -> str:
        return "\n".join([f"{self.dag}: {self.state} in {self.seconds:.0f} s", *(f"  {task}" for task in self.tasks)])


class Api:
    def __init__(self, url: str, logs: Path, check_servers: Callable[[], None]) -> None:
        # The server answers nobody while it sets up for its first task, which on busy cores takes minutes.
        self._client = httpx.Client(base_url=f"{url}/api/v2", timeout=START_SECONDS, trust_env=False)
        self._token_url = f"{url}/auth/token"
        self._logs = logs
        self._check_servers = check_servers

    @contextlib.contextmanager
    def logged_in(self, user: str, password: str) -> Iterator[None]:
        with self._client:
            token = self.call("POST", self._token_url, json={"username": user, "password": password})["access_token"]
            self._client.headers["Authorization"] = f"Bearer {token}"
            yield

    def call(self, method: str, path: str, **options: Any) -> Any:
        try:
            # The server drops idle connections, and could drop one just as it is used again.
            response = self._client.request(method, path, headers={"Connection": "close"}, **options)
        except httpx.TransportError as error:
            self._check_servers()
            raise JobError(f"Airflow's API did not answer: {error}") from None
        if response.is_client_error:
            raise UsageError(f"Airflow refused: {response.json()['detail']}")
        if response.is_error:
            raise JobError(f"Airflow's API failed with {response.status_code}. See the logs in {self._logs.parent}.")
        return response.json()

    def dag_ids(self) -> list[str]:
        """The DAGs parsed so far."""
        for fault in self.call("GET", "/importErrors")["import_errors"]:
            raise UsageError(f"Airflow could not load the DAGs: {fault['stack_trace'].strip().splitlines()[-1]}")
        return [dag["dag_id"] for dag in self.call("GET", "/dags")["dags"]]

    def add_pool(self, name: str, slots: int) -> None:
        self.call("POST", "/pools", json={"name": name, "slots": slots, "include_deferred": True})

    def unpause(self, dag_id: str) -> None:
        self.call("PATCH", f"/dags/{dag_id}", json={"is_paused": False})

    def watch(self, dag_id: str) -> None:
        """Unpause a DAG that a trigger wakes. Airflow starts the trigger only when it next parses the DAG."""
        self.unpause(dag_id)
        self.call("PUT", f"/parseDagFile/{self.call('GET', f'/dags/{dag_id}')['file_token']}")

    def runs(self, dag_id: str) -> list[dict[str, Any]]:
        return self._all(f"/dags/{dag_id}/dagRuns", "dag_runs", order_by="id")

    def trigger(self, dag_id: str, form: Mapping[str, object] | None = None) -> str:
        self.unpause(dag_id)
        run = self.call("POST", f"/dags/{dag_id}/dagRuns", json={"logical_date": None, "conf": form or {}})
        return str(run["dag_run_id"])

    def run(self, dag_id: str, form: Mapping[str, object] | None = None) -> DagRun:
        """Trigger a DAG, and wait for the scheduler to run it to its end."""
        return self.wait(dag_id, self.trigger(dag_id, form))

    def wait(self, dag_id: str, run_id: str) -> DagRun:
        path = f"/dags/{dag_id}/dagRuns/{quote(run_id)}"
        announced = set()
        while True:
            run = self.call("GET", path)
            tasks = self._all(f"{path}/taskInstances", "task_instances", order_by="id")
            if run["state"] in ENDED:
                tasks.sort(key=lambda task: (not task["try_number"], task["start_date"] or ""))
                return DagRun(
                    dag_id, run["state"], run["duration"] or 0, [self._task_run(path, task) for task in tasks]
                )
            for task in tasks:
                if (step := (_label(task), task["state"], task["try_number"])) not in announced:
                    announced.add(step)
                    if task["state"] == "running":
                        log.info("%s: %s", dag_id, _label(task))
                    elif task["state"] == "up_for_retry":
                        log.info("%s: %s will be tried again: %s", dag_id, _label(task), _error(self._log_file(task)))
            self._check_servers()
            time.sleep(1)

    def _all(self, path: str, key: str, **query: str) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        while True:
            page = self.call("GET", path, params={**query, "limit": PAGE, "offset": len(found)})[key]
            found += page
            if len(page) < PAGE:
                return found

    def _task_run(self, run_path: str, task: Mapping[str, Any]) -> TaskRun:
        report, file = None, self._log_file(task)
        if task["state"] in ENDED:
            path = f"{run_path}/taskInstances/{task['task_id']}/xcomEntries/report"
            with contextlib.suppress(UsageError):
                report = self.call("GET", path, params={"map_index": task["map_index"]})["value"]
        error = _error(file) if task["state"] == "failed" else None
        return TaskRun(_label(task), task["state"], task["try_number"], task["duration"] or 0, report, error, file)

    def _log_file(self, task: Mapping[str, Any]) -> Path | None:
        folder = self._logs / f"dag_id={task['dag_id']}/run_id={task['dag_run_id']}/task_id={task['task_id']}"
        shard = f"map_index={task['map_index']}" if task["map_index"] >= 0 else ""
        return max((folder / shard).glob("attempt=*.log"), key=lambda file: file.stat().st_mtime, default=None)


def _label(task: Mapping[str, Any]) -> str:
    return f"{task['task_id']}[{task['map_index']}]" if task["map_index"] >= 0 else str(task["task_id"])


def _error(file: Path | None) -> str:
    """The last exception in a task's log, which Airflow writes as JSON lines."""
    for line in reversed(file.read_text(encoding="utf-8").splitlines() if file else []):
        if '"error_detail"' in line:
            return str(json.loads(line)["error_detail"][0]["exc_value"])
    return "it was killed."

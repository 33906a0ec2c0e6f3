"""A real Airflow for one config, on loopback. `airflow standalone` would listen on every interface."""

import contextlib
import json
import logging
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from longhist.jobs.config import Config
from longhist.jobs.local.api import Api
from longhist.jobs.local.init import dag_file
from longhist.jobs.local.servers import HOST, Server, free_port, is_listening, serve, wait_until

log = logging.getLogger(__name__)

AIRFLOW = (sys.executable, "-P", "-m", "airflow")
COMPONENTS = {
    "api-server": (),
    "dag-processor": (),
    "scheduler": ("--skip-serve-logs",),
    "triggerer": ("--skip-serve-logs",),
}
SETTINGS: dict[str, dict[str, object]] = {
    "core": {"load_examples": False, "parallelism": 4, "hostname_callable": "socket.gethostname"},
    "api": {"host": HOST, "instance_name": "longhist"},
    # `longhist run retrain` may outlast the default of one day.
    "api_auth": {"jwt_expiration_time": 30 * 86_400},
    "dag_processor": {"parsing_processes": 1, "print_stats_interval": 0},
    "logging": {"colored_console_log": False, "uvicorn_logging_level": "WARNING"},
    "scheduler": {
        "batch_asset_events": True,
        # By default, what a killed scheduler or worker left behind waits five minutes.
        "orphaned_tasks_check_interval": 10,
        "task_instance_heartbeat_timeout": 60,
    },
    # On a laptop the API server shares its cores with Spark and torch.
    "workers": {"execution_api_timeout": 30},
}


class LocalAirflow:
    """Airflow's four components, with their database and logs in `home`."""

    def __init__(self, home: Path, environment: Mapping[str, str], port: int) -> None:
        self.home = home
        self.url = f"http://{HOST}:{port}"
        self.user, self.password = "admin", secrets.token_urlsafe(12)
        self.servers: dict[str, Server] = {}
        self.api = Api(self.url, home / "logs", self.check)
        self._stops: dict[str, contextlib.ExitStack] = {}
        instance: dict[str, dict[str, object]] = {
            "core": {"simple_auth_manager_passwords_file": home / "passwords.json"},
            "api": {"port": port, "base_url": self.url},
        }
        # Settings meant for another Airflow must not point this one at its database. AIRFLOW_CONN_* is kept.
        self.environment = {
            **{
                name: value
                for name, value in environment.items()
                if not name.startswith(("AIRFLOW__", "AIRFLOW_CONFIG"))
            },
            **_variables(SETTINGS),
            **_variables(instance),
            "AIRFLOW_HOME": str(home),
            "no_proxy": ",".join(filter(None, [environment.get("no_proxy") or environment.get("NO_PROXY"), HOST])),
        }

    def start(self, component: str) -> None:
        stop = self._stops[component] = contextlib.ExitStack()
        arguments = [*AIRFLOW, component, *COMPONENTS[component]]
        self.servers[component] = stop.enter_context(serve(component, arguments, self.home, self.environment))

    def kill(self, component: str) -> None:
        """Kill it and its tasks. Every task is safe to kill, and SIGTERM would wait for them."""
        with self._stops.pop(component), contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.servers.pop(component).process.pid)
            family = [parent, *parent.children(recursive=True)]
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def check(self) -> None:
        for server in self.servers.values():
            server.check()


@contextlib.contextmanager
def local_airflow(
    config: Config, home: Path, environment: Mapping[str, str], *, scheduled: bool
) -> Iterator[LocalAirflow]:
    """Start one in the empty folder `home`, and wait until it knows the DAGs. They start paused."""
    port = free_port(preferred=8080 if scheduled else 0)
    airflow = LocalAirflow(home, environment, port)
    (home / "dags").mkdir(parents=True)
    (home / "dags" / "longhist_dags.py").write_text(dag_file(config.file, scheduled=scheduled), encoding="utf-8")
    (home / "passwords.json").write_text(json.dumps({airflow.user: airflow.password}), encoding="utf-8")

    log.info("Starting Airflow, with its logs in %s", home)
    with serve("migrate", [*AIRFLOW, "db", "migrate"], home, airflow.environment) as migrate:
        migrate.finish()
    try:
        for component in COMPONENTS:
            airflow.start(component)
        servers = list(airflow.servers.values())
        wait_until(lambda: is_listening(port), servers, "Airflow's API server")
        with airflow.api.logged_in(airflow.user, airflow.password):
            wait_until(airflow.api.dag_ids, servers, "Airflow's DAG processor")
            if config.airflow.kubernetes and (gpu := config.airflow.kubernetes.gpu):
                airflow.api.add_pool(f"{config.name}_gpu", max(config.encode.shards, gpu.train_gpus))
                airflow.api.add_pool(f"{config.name}_click_gpu", 1)
            yield airflow
    finally:
        for component in reversed(list(airflow.servers)):
            airflow.kill(component)


def _variables(settings: Mapping[str, Mapping[str, object]]) -> dict[str, str]:
    return {
        f"AIRFLOW__{section}__{key}".upper(): str(value)
        for section, options in settings.items()
        for key, value in options.items()
    }

"""Servers on this machine's loopback, which end when their block does."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from longhist.jobs.errors import JobError
from longhist.jobs.local.child_process import child_process

HOST = "127.0.0.1"
START_SECONDS = 300


@dataclass(frozen=True)
class Server:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def finish(self) -> None:
        """Wait for a program that is meant to end."""
        if self.process.wait():
            self.check()

    def check(self) -> None:
        if self.process.poll() is not None:
            end = "\n".join(self.log.read_text(encoding="utf-8", errors="replace").splitlines()[-15:])
            raise JobError(f"{self.name} stopped with {self.process.returncode}. {self.log} ends:\n{end}")


@contextlib.contextmanager
def serve(name: str, arguments: Sequence[str], folder: Path, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    log = folder / f"{name}.log"
    with log.open("ab") as file, child_process(arguments, cwd=folder, env=env, stdout=file, stderr=file) as process:
        yield Server(name, process, log)


@contextlib.contextmanager
def local_redis(folder: Path) -> Iterator[str]:
    """The URL of an empty Redis. It saves nothing: the warehouse holds the truth."""
    require_redis()
    port = free_port()
    with serve("redis", ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""], folder) as server:
        wait_until(lambda: is_listening(port), [server], "Redis")
        yield f"redis://{HOST}:{port}/0"


def require_redis() -> None:
    if shutil.which("redis-server") is None:
        if sys.platform == "darwin":
            install = "brew install redis"
        else:
            install = "sudo dnf install redis" if shutil.which("dnf") else "sudo apt-get install redis-server"
        raise JobError(f"redis-server is not on the PATH. Install it with: {install}")


def wait_until(ready: Callable[[], object], servers: Sequence[Server], what: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not ready():
        for server in servers:
            server.check()
        if time.monotonic() > deadline:
            raise JobError(f"{what} did not start in {START_SECONDS} s. See the logs in {servers[0].log.parent}.")
        time.sleep(0.2)


def free_port(preferred: int = 0) -> int:
    with socket.create_server((HOST, 0 if preferred and is_listening(preferred) else preferred)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0

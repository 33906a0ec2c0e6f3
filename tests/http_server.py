"""`longhist serve` in a process of its own, on loopback."""

import contextlib
import os
import signal
import threading

import httpx
from processes import eventually

from longhist.jobs.local.servers import free_port


class HttpServer:
    def __init__(self, project, *options, **environment):
        self.port, self.log = free_port(), []
        options = ("--port", self.port, "--drain", 0, "--max-wait", 120, *options)
        self.process = project.spawn("serve", *options, **environment)
        self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True)
        self._reader.start()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=self.url, timeout=240, trust_env=False)

    def __enter__(self):
        try:
            eventually(self._answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reader.join()
        self.process.stdout.close()
        self.process.stderr.close()

    def post(self, path, status=200, **body):
        reply = self.client.post(f"/v1/{path}", json=body)
        assert reply.status_code == status, (reply.text, "".join(self.log))
        return reply.json()

    def live(self):
        return self.client.get("/healthz").json().get("model_version")

    def metric(self, series):
        lines = self.client.get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"longhist_serve_{series}"))

    def _answers(self):
        assert self.process.poll() is None, "".join(self.log)
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/healthz")

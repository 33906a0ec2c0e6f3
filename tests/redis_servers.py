"""Real Redis servers on loopback, for tests that stop, fill, reshard or fail them over."""

import contextlib
import select
import socket
import socketserver
import subprocess
import threading

import redis
from processes import eventually
from redis.backoff import NoBackoff
from redis.retry import Retry

from longhist.jobs.local.servers import free_port, is_listening


class Server:
    def __init__(self, folder, *settings, sentinel=False):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 1), protocol=2)
        self.folder = folder / str(self.port)
        self.folder.mkdir()
        (self.folder / "redis.conf").write_text("\n".join(["bind 127.0.0.1", f"port {self.port}", *settings]))
        self._arguments = ["redis-server", "redis.conf", *(["--sentinel"] if sentinel else ["--save", ""])]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._arguments, cwd=self.folder, stdout=subprocess.DEVNULL)
        eventually(lambda: is_listening(self.port) and not self.client.info().get("loading"))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """From whatever it last saved."""
        self.kill()
        self.start()


class Cluster:
    """Three primaries."""

    def __init__(self, start):
        buses = [free_port() for _ in range(3)]
        self.nodes = [start("cluster-enabled yes", f"cluster-port {bus}") for bus in buses]
        for number, node in enumerate(self.nodes):
            first, end = (16384 * part // 3 for part in (number, number + 1))
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for node in self.nodes[1:]:
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, buses[0])
        eventually(lambda: all(b"cluster_state:ok" in _cluster(node, "INFO") for node in self.nodes))
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)

    def move_slot(self, slot, source, target, half_way=lambda: None):
        """What `redis-cli --cluster reshard` does, with a pause while the slot's keys are on both nodes."""
        source_id, target_id = _cluster(source, "MYID"), _cluster(target, "MYID")
        _cluster(target, "SETSLOT", slot, "IMPORTING", source_id)
        _cluster(source, "SETSLOT", slot, "MIGRATING", target_id)
        count = max(1, _cluster(source, "COUNTKEYSINSLOT", slot) // 2)
        while keys := _cluster(source, "GETKEYSINSLOT", slot, count):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
            half_way()
            half_way, count = (lambda: None), 1000
        for node in (target, source, *self.nodes):
            _cluster(node, "SETSLOT", slot, "NODE", target_id)


class SentinelGroup:
    """A primary, its replica and one Sentinel."""

    def __init__(self, start):
        self.primary = start("repl-diskless-sync-delay 0")
        self.replica = start(f"replicaof 127.0.0.1 {self.primary.port}")
        eventually(lambda: self.replica.client.info("replication")["master_link_status"] == "up")
        watch = [f"sentinel monitor vectors 127.0.0.1 {self.primary.port} 1"]
        self.sentinel = start(*watch, "sentinel down-after-milliseconds vectors 1500", sentinel=True)
        eventually(
            lambda: [r for r in self.sentinel.client.sentinel_slaves("vectors") if r["master-link-status"] == "ok"]
        )
        self.url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{self.sentinel.port}/vectors"

    def has_failed_over(self):
        return self.sentinel.client.sentinel_masters()["vectors"]["port"] == self.replica.port


def _cluster(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


class Endpoint(socketserver.ThreadingTCPServer):
    """One address that leads new connections to `target`, as a managed Redis's DNS name does. Old ones stay put."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.url = target, f"redis://127.0.0.1:{self.server_address[1]}/0"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target.port)) as target, contextlib.suppress(OSError):
            other_end = {self.request: target, target: self.request}
            while data := (ready := select.select(other_end, [], [])[0][0]).recv(1 << 16):
                other_end[ready].sendall(data)

"""A real kube-apiserver on loopback, with one node that runs each pod's command as a process."""

import base64
import contextlib
import json
import re
import shutil
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from processes import eventually

from longhist.jobs.local.child_process import child_process
from longhist.jobs.local.servers import HOST, free_port, is_listening, serve, wait_until

PODS = "/api/v1/namespaces/longhist/pods"
USERS = {"admin": 'admin,1,"system:masters"', "airflow": "system:serviceaccount:airflow:airflow-worker,2"}


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on the PATH; docs/deployment.md says where to get them")


class Cluster:
    def __init__(self, folder, port):
        self.folder, self.url = folder, f"https://{HOST}:{port}"
        trust = ssl.create_default_context(cafile=folder / "apiserver.crt")
        self.admin = httpx.Client(
            base_url=self.url, verify=trust, headers={"Authorization": "Bearer admin"}, timeout=60, trust_env=False
        )

    def kubeconfig(self, user):
        server = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": user, "user": {"token": user}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": user}}],
            "current-context": "local",
        }
        (self.folder / f"{user}.json").write_text(json.dumps(config))
        return self.folder / f"{user}.json"

    def airflow_connection(self):
        """With only the permissions of docker/kubernetes/access.yaml."""
        return json.dumps({"conn_type": "kubernetes", "extra": {"kube_config_path": str(self.kubeconfig("airflow"))}})

    def kubectl(self, *arguments):
        options = [f"--kubeconfig={self.kubeconfig('admin')}", f"--cache-dir={self.folder}/cache"]
        subprocess.run(["kubectl", *options, *arguments], check=True)


@contextlib.contextmanager
def api_server(folder):
    require("etcd", "kube-apiserver", "kubectl", "openssl")
    etcd, peers, port = f"http://{HOST}:{free_port()}", f"http://{HOST}:{free_port()}", free_port()
    key = folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text("".join(f"{token},{user}\n" for token, user in USERS.items()))
    store = ["etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peers}"]
    api = [
        *("kube-apiserver", f"--etcd-servers={etcd}", f"--cert-dir={folder}", f"--secure-port={port}"),
        *(f"--bind-address={HOST}", f"--advertise-address={HOST}", "--endpoint-reconciler-type=none"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=test", "--authorization-mode=RBAC", f"--token-auth-file={folder}/tokens.csv"),
    ]
    with serve("etcd", store, folder) as first, serve("kube-apiserver", api, folder) as second:
        wait_until(lambda: is_listening(port), [first, second], "kube-apiserver")
        cluster = Cluster(folder, port)
        with cluster.admin:
            eventually(lambda: cluster.admin.get("/readyz").is_success)
            yield cluster
        second.process.kill()


class Node(ThreadingHTTPServer):
    """Does a kubelet's part: starts each new pod, reports its state, and serves its log.

    `images` gives the folder of programs that stands for each image. `preempt` picks pods to kill, once each.
    """

    def __init__(self, cluster, images):
        super().__init__((HOST, 0), LogHandler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cluster.folder / "apiserver.crt", cluster.folder / "apiserver.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.admin, self.home, self.images = cluster.admin, cluster.folder, images
        self.pods, self.logs, self.ended = [], {}, {}
        self.preempt = lambda pod: False
        self.stopping = threading.Event()

    def __enter__(self):
        status = {
            "addresses": [{"type": "InternalIP", "address": HOST}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server_port}},
        }
        self.admin.post("/api/v1/nodes", json={"metadata": {"name": "node"}, "status": status}).raise_for_status()
        self.threads = [threading.Thread(target=work) for work in (self.serve_forever, self.watch)]
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        for thread in self.threads:
            thread.join()
        self.server_close()
        self.admin.delete("/api/v1/nodes/node").raise_for_status()

    def watch(self):
        while not self.stopping.wait(0.5):
            for pod in self.admin.get(PODS).json()["items"]:
                name = pod["metadata"]["name"]
                if name not in self.logs:
                    self.pods.append(pod)
                    self.logs[name], self.ended[name] = [], threading.Event()
                    threading.Thread(target=self.run, args=[name, pod], daemon=True).start()

    def run(self, name, pod):
        [container] = pod["spec"]["containers"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        self.admin.post(f"{PODS}/{name}/binding", json=binding).raise_for_status()
        self.report(name, container, "Running", {"running": {"startedAt": now()}})
        environment = self.environment(pod, container)
        arguments = [expand(argument, environment) for argument in container["command"] + container["args"]]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with child_process(arguments, env=environment, cwd=self.home, **output) as process:
            if self.preempt(pod):
                process.kill()
            for line in process.stdout:
                self.logs[name].append((now(), line))
            code = process.wait() if process.wait() >= 0 else 128 - process.returncode
        ended = {"terminated": {"exitCode": code, "finishedAt": now()}}
        self.report(name, container, "Failed" if code else "Succeeded", ended)
        self.ended[name].set()

    def environment(self, pod, container):
        """Only what the image and the pod give. The config would be mounted just where this machine has it."""
        environment = {"PATH": f"{self.images[container['image']]}:/usr/bin:/bin", "HOME": str(self.home)}
        for source in container.get("envFrom", []):
            secret = self.admin.get(f"/api/v1/namespaces/longhist/secrets/{source['secretRef']['name']}").json()
            environment |= {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        environment |= {variable["name"]: expand(variable["value"], environment) for variable in container["env"]}
        config = environment["LONGHIST_CONFIG"]
        assert mounted_files(pod)[config] == Path(config).read_text()
        return environment

    def report(self, name, container, phase, state):
        status = {"name": container["name"], "image": container["image"], "state": state}
        patch = json.dumps({"status": {"phase": phase, "containerStatuses": [status]}})
        headers = {"Content-Type": "application/merge-patch+json"}
        self.admin.patch(f"{PODS}/{name}/status", content=patch, headers=headers).raise_for_status()


class LogHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, query = self.path.split("/")[3], parse_qs(urlsplit(self.path).query)
        self.send_response(200)
        self.end_headers()
        if "follow" in query:
            self.server.ended[name].wait()
        since = now(seconds_ago=int(query["sinceSeconds"][0])) if "sinceSeconds" in query else ""
        lines = [(time, line) for time, line in self.server.logs[name] if time >= since]
        self.wfile.write("".join(f"{time} {line}" if "timestamps" in query else line for time, line in lines).encode())

    def log_message(self, *_):
        pass


def mounted_files(pod):
    """The content, by path, of the files that a kubelet would make of the pod's annotations."""
    [volume] = [volume for volume in pod["spec"]["volumes"] if "downwardAPI" in volume]
    annotations = {item["path"]: item["fieldRef"]["fieldPath"].split("'")[1] for item in volume["downwardAPI"]["items"]}
    mounts = [mount for mount in pod["spec"]["containers"][0]["volumeMounts"] if mount["name"] == volume["name"]]
    return {mount["mountPath"]: pod["metadata"]["annotations"][annotations[mount["subPath"]]] for mount in mounts}


def now(seconds_ago=0):
    return (datetime.now(UTC) - timedelta(seconds=seconds_ago)).strftime("%Y-%m-%dT%H:%M:%SZ")


def expand(text, environment):
    """Kubernetes' rule: `$(NAME)` is that variable if there is one, and `$$` is `$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: environment.get(found[1], found[0]) if found[1] else "$", text)

"""Redis URLs: a single server, a Sentinel group or a cluster, with or without TLS."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, unquote, urlsplit

Topology = Literal["single", "sentinel", "cluster"]

SCHEMES: dict[str, Topology] = {
    **dict.fromkeys(["redis", "rediss", "unix"], "single"),
    **dict.fromkeys(["redis+sentinel", "rediss+sentinel"], "sentinel"),
    **dict.fromkeys(["redis+cluster", "rediss+cluster"], "cluster"),
}
OPTIONS: dict[str, Any] = {
    **dict.fromkeys(["username", "password", "sentinel_username", "sentinel_password", "client_name"], str),
    **dict.fromkeys(["ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_cert_reqs"], str),
    **dict.fromkeys(["socket_timeout", "socket_connect_timeout"], float),
    **dict.fromkeys(["db", "max_connections"], int),
    "ssl_check_hostname": lambda text: {"true": True, "false": False}[text.lower()],
}


@dataclass(frozen=True)
class Address:
    topology: Topology
    hosts: list[tuple[str, int]]
    service: str
    shown: str
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            return cls._parse(url.strip())
        except (ValueError, LookupError):
            pass
        # Any part of a URL that cannot be read may be a piece of its password, so none is quoted or chained.
        raise ValueError(
            "The Redis URL cannot be read. Write redis://[USER:PASSWORD@]HOST:PORT/DB, "
            "redis+sentinel://HOST:PORT,HOST:PORT/SERVICE or redis+cluster://HOST:PORT,HOST:PORT (rediss for TLS), "
            f"with the password percent-encoded. Options: {', '.join(OPTIONS)}."
        )

    @classmethod
    def _parse(cls, url: str) -> Self:
        parts = urlsplit(url)
        topology = SCHEMES[parts.scheme]
        if "#" in url or "@" in parts.path + parts.query:
            raise ValueError
        options = {name: OPTIONS[name](value) for name, value in parse_qsl(parts.query, strict_parsing=True)}
        credentials = {"username": parts.username, "password": parts.password}
        options |= {name: unquote(value) for name, value in credentials.items() if value}
        if parts.scheme == "unix":
            return cls(topology, [], "", f"unix://{parts.path}", options | {"unix_socket_path": unquote(parts.path)})

        listed = parts.netloc.rpartition("@")[2]
        default_port = 26379 if topology == "sentinel" else 6379
        nodes = [urlsplit(f"//{node}") for node in listed.split(",")]
        hosts = [(node.hostname or "localhost", node.port or default_port) for node in nodes]
        path = [unquote(step) for step in parts.path.split("/") if step]
        service = path.pop(0) if topology == "sentinel" else ""
        if path and (db := int("/".join(path))):
            options["db"] = db
        if parts.scheme.startswith("rediss"):
            options["ssl"] = True
        elif any(name.startswith("ssl") for name in options):
            raise ValueError
        if (topology == "single" and len(hosts) > 1) or (topology == "cluster" and options.pop("db", 0)):
            raise ValueError
        return cls(topology, hosts, service, f"{parts.scheme}://{listed}{parts.path}", options)

    def without_secrets(self, text: str) -> str:
        for name, value in self.options.items():
            if name.endswith("password"):
                text = text.replace(value, "***")
        return text

"""Whether a Redis server has lost data since a publication, which its keys alone cannot show.

An old snapshot looks like a healthy Redis, and an evicted record like a user who never had one. So each publication
leaves a `Stamp` of the server as it began, and readers compare that with the server's INFO.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

INFO_SECTIONS = ("server", "memory", "persistence", "stats")


class Incident(Enum):
    """What has happened to a server since a stamp. Each value completes "Redis …"."""

    RESTARTED = "restarted from a snapshot"
    EVICTED = "has evicted keys"
    REPLACED = "failed over, restarted or was resharded"


@dataclass(frozen=True)
class Stamp:
    time: int  # microseconds, by the server's clock
    run_id: str
    evicted_keys: int

    def __str__(self) -> str:
        return f"{self.time} {self.run_id} {self.evicted_keys}"

    @classmethod
    def parse(cls, mark: bytes) -> Self | None:
        """Release 0.1.0 marked coverage with a random id, which says nothing of the server."""
        match mark.split():
            case [time, run_id, evicted_keys]:
                return cls(int(time), run_id.decode(), int(evicted_keys))
        return None


@dataclass(frozen=True)
class ServerInfo:
    stamp: Stamp
    started_at: int  # seconds
    from_snapshot: bool
    evicting_policy: str | None
    used_memory: int
    memory_limit: int | None  # its maxmemory, or else the machine's

    @classmethod
    def parse(cls, info: Mapping[str, Any]) -> Self:
        # A replica, or a primary that was one, has its data from another primary. An AOF is at most seconds behind.
        is_current = info["total_net_repl_input_bytes"] or info["aof_enabled"]
        can_evict = info["maxmemory"] and info["maxmemory_policy"] != "noeviction"
        return cls(
            Stamp(info["server_time_usec"], str(info["run_id"]), info["evicted_keys"]),
            started_at=info["server_time_usec"] // 1_000_000 - info["uptime_in_seconds"],
            from_snapshot=info["rdb_last_load_keys_loaded"] > 0 and not is_current,
            evicting_policy=info["maxmemory_policy"] if can_evict else None,
            used_memory=info["used_memory"],
            memory_limit=info["maxmemory"] or info.get("total_system_memory"),
        )

    def incident_since(self, then: Stamp) -> Incident | None:
        """The worst, if there were several."""
        is_same_process = self.stamp.run_id == then.run_id
        if not is_same_process and self.from_snapshot and self.started_at >= then.time // 1_000_000:
            return Incident.RESTARTED
        if self.stamp.evicted_keys > (then.evicted_keys if is_same_process else 0):
            return Incident.EVICTED
        return None if is_same_process else Incident.REPLACED

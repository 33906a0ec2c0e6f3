"""How many threads a command may keep busy. It imports nothing heavy, since it must run before torch loads."""

import contextlib
import math
import os
import sys
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, and v1


def cpu_count() -> int:
    """The CPUs that this process may run on, capped by its container's limit."""
    return min(_visible_cpus(), _container_limit() or sys.maxsize)


def limit_threads() -> None:
    """Set the variables that torch, Arrow and BLAS read when they load. Values that are already set stay."""
    if cpu_count() < _visible_cpus():
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count()))
    # An OpenMP thread that waits for another spins for milliseconds by default. On busy cores it thereby keeps the
    # other from running, at every operation. A short spin still spans the gap between two operations on idle cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _visible_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _container_limit() -> int | None:
    for names in QUOTA_FILES:
        with contextlib.suppress(OSError):
            quota, period = " ".join((CGROUP / name).read_text() for name in names).split()
            return None if quota in ("max", "-1") else math.ceil(int(quota) / int(period))
    return None

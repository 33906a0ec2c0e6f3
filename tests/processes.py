"""Waiting for other processes."""

import sys
import time

import psutil

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def eventually(condition, seconds=240):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return value


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def await_death(pids):
    for pid in pids:
        eventually(lambda pid=pid: is_dead(pid), seconds=30)

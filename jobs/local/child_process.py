"""Child processes that cannot outlive their parent."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

LONGHIST = (sys.executable, "-P", "-m", "longhist.jobs.cli")
"""The `longhist` command of this environment, whatever is on the PATH."""

# The watchdog kills its process group once its standard input closes. The kernel closes that pipe however the parent
# ends, `kill -9` included, on Linux and macOS alike.
WATCHDOG = "import os, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); os.read(0, 1); os.killpg(0, 9)"
GRACE_SECONDS = 10


@contextlib.contextmanager
def child_process(arguments: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Run a program in a process group of its own, which ends with this block or with this process."""
    watchdog = [sys.executable, "-I", "-S", "-c", WATCHDOG]
    with subprocess.Popen(watchdog, stdin=subprocess.PIPE, process_group=0) as leader:
        child = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, process_group=leader.pid, **options)
        try:
            yield child
        finally:
            os.killpg(leader.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
            os.killpg(leader.pid, signal.SIGKILL)
            child.communicate()

"""Reading what a command prints. `jobs/cli/output.py` is the other side."""

import json
import logging
from collections.abc import Callable
from typing import Any

Report = dict[str, Any]

TASK_ENVIRONMENT = {"LONGHIST_TASK": "1", "PYTHONUNBUFFERED": "1", "TQDM_MININTERVAL": "30"}
"""Makes a command print for `Output`: each line as it comes, and a progress bar only now and then."""

LEVELS = {"[WARNING]": logging.WARNING, "[ERROR]": logging.ERROR}
"""Only the command's own lines begin so. The JVM starts a harmless one with "WARNING:" in every Spark job."""


class Output:
    """Passes a command's log on, and keeps its JSON: a report, an error, or a report and then an error.

    A pod's log mixes standard output and standard error, so JSON is known by its shape.
    """

    def __init__(self, log: Callable[[int, str, str], object]) -> None:
        self.report: Report | None = None
        self.warnings = 0
        self._log = log
        self._error: dict[str, Any] | None = None
        self._last_message = "it printed nothing."

    def read(self, line: str, *, already_logged: bool = False) -> None:
        if (printed := _json_object(line)) is not None:
            if printed.keys() == {"error", "transient"}:
                self._error = printed
            else:
                self.report = printed
        elif line := line.rstrip():
            prefix, _, rest = line.partition(" ")
            level, self._last_message = (LEVELS[prefix], rest) if prefix in LEVELS else (logging.INFO, line)
            self.warnings += level == logging.WARNING
            if not already_logged:
                self._log(level, "%s", self._last_message)

    @property
    def cause(self) -> str:
        return str(self._error["error"]) if self._error else "\n".join(self._failures or [self._last_message])

    @property
    def would_fail_again(self) -> bool:
        return not self._error["transient"] if self._error else bool(self._failures)

    @property
    def _failures(self) -> list[str]:
        return (self.report or {}).get("failures") or []


def _json_object(line: str) -> Report | None:
    try:
        return json.loads(line) if line.startswith("{") else None
    except ValueError:
        return None

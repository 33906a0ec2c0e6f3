"""What a command costs as a process, with all that it starts: Spark's JVM and its Python workers too."""

import contextlib
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil

LONGHIST = [sys.executable, "-m", "longhist.jobs.cli"]
SAMPLE_SECONDS = (0.01, 0.2)  # the interval grows with the command's age, so that watching it costs little


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: int  # the sum of the resident sets, so pages that processes share count more than once


def measure(command: list[str], folder: Path) -> tuple[Cost, str]:
    """And its output."""
    start, peak, cpu = time.perf_counter(), 0, dict[int, float]()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process, has_ended = psutil.Popen(command, cwd=folder, stdout=output, stderr=errors), False
        while not has_ended:
            time.sleep(sorted([(time.perf_counter() - start) / 100, *SAMPLE_SECONDS])[1])
            has_ended, resident = process.status() == psutil.STATUS_ZOMBIE, 0
            for each in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    cpu[each.pid] = sum(each.cpu_times()[:2])
                    resident += each.memory_info().rss
            peak = max(peak, resident)
        cost = Cost(round(time.perf_counter() - start, 2), round(sum(cpu.values()), 2), round(peak / 1e6))
        output.seek(0)
        errors.seek(0)
        if process.wait():
            raise click.ClickException(f"{' '.join(command)} exited with {process.returncode}:\n{errors.read()}")
        return cost, output.read()


def longhist(folder: Path, *arguments: str) -> tuple[Cost, dict[str, Any]]:
    """And its report."""
    cost, output = measure([*LONGHIST, *arguments, "--json"], folder)
    return cost, json.loads(output)

"""What parsing the DAGs costs, beside a DAG file with one empty task, each in a fresh interpreter."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from longhist.jobs.local.init import init

REPEATS = 7
EMPTY_DAG = """
from airflow.sdk import DAG, BaseOperator
with DAG("empty", schedule="@daily"):
    BaseOperator(task_id="empty")
"""
TIMER = """
import runpy, sys, time
start = time.perf_counter()
runpy.run_path(sys.argv[1])
print(time.perf_counter() - start)
"""


def seconds(file: Path, home: str) -> float:
    environment = os.environ | {"AIRFLOW_HOME": home}
    timed = subprocess.run([sys.executable, "-c", TIMER, file], env=environment, capture_output=True, check=True)
    return float(timed.stdout.splitlines()[-1])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = {"longhist": init(Path(folder)).written[1], "empty_dag": Path(folder, "empty.py")}
        files["empty_dag"].write_text(EMPTY_DAG)
        rounds = [{name: seconds(file, folder) for name, file in files.items()} for _ in range(REPEATS)]
    medians = {f"{name}_s": statistics.median(timed[name] for timed in rounds) for name in files}
    medians["beyond_airflow_s"] = statistics.median(timed["longhist"] - timed["empty_dag"] for timed in rounds)
    print(json.dumps({name: round(value, 3) for name, value in medians.items()}))


if __name__ == "__main__":
    main()

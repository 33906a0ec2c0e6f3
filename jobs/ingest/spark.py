"""A Spark session that starts when it is first needed, and fails in plain words."""

import contextlib
import json
import logging
import os
import pickle
import re
import shlex
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self, TypeVar

import pyarrow as pa

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.cpus import cpu_count
from longhist.jobs.errors import JobError, TransientError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log = logging.getLogger(__name__)

Task = TypeVar("Task")
Result = TypeVar("Result")

# Below this, a local master could only add its start-up to what threads do on the same cores.
SMALL_JOB_BYTES = 512 << 20
TASK_BYTES = 64 << 20
# Below this much text, Java's optimising compiler costs more time than it saves.
SHORT_JOB_BYTES = 128 << 20

GET_JAVA = "brew install --cask temurin@17" if sys.platform == "darwin" else "sudo apt-get install default-jre-headless"

LOG_SETTINGS = Path(__file__).with_name("log4j2.properties")

JAVA_OPTIONS = (
    "-XX:+UseParallelGC",
    "-XX:MetaspaceSize=256m",  # or else loading Spark's classes sets off one full collection after another
    "-XX:+UseTransparentHugePages",
    "-Darrow.enable_unsafe_memory_access=true",  # no bounds check on each value, as in the rest of Spark
    "-Xlog:disable -Xlog:all=warning:stderr",  # standard output is for the command's report
    f'"-Dlog4j2.configurationFile={LOG_SETTINGS.as_uri()}"',
)
SHORT_JOB_JAVA_OPTIONS = ("-XX:TieredStopAtLevel=1",)
LONG_JOB_JAVA_OPTIONS = (
    "-XX:InitialRAMPercentage=100",  # up to spark.driver.memory: growing the heap takes a full collection each time
    # Only what runs for each row is worth optimising. At the default thresholds, it waits behind Spark's start-up.
    "-XX:Tier4InvocationThreshold=100000 -XX:Tier4MinInvocationThreshold=20000",
    "-XX:Tier4CompileThreshold=150000 -XX:Tier4BackEdgeThreshold=400000",
)
LOCAL_OPTIONS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.python.daemon.module": "longhist.jobs.ingest.worker_daemon",
}
DEFAULT_OPTIONS = {
    "spark.driver.memory": "2g",
    "spark.executorEnv.PYTHONWARNINGS": "ignore",
    "spark.ui.showConsoleProgress": "false",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.adaptive.enabled": "false",
    # Java never compiles a longer method, and a whole mapping fused into one would be interpreted for good.
    "spark.sql.codegen.hugeMethodLimit": "8000",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "4096",
    # No limit, since any other is slow. `mapping/padding.py` bounds the bytes.
    "spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1),
}
REQUIRED_OPTIONS = {
    # A value that a mapping cannot cast must cost its row, not the job.
    "spark.sql.ansi.enabled": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.caseSensitive": "false",
}


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{home}/bin/java" if home else "java"):
        where = f"JAVA_HOME ({home}) has none" if home else "there is none on PATH"
        raise JobError(f"Spark needs Java 17 or later, and {where}. Install it: {GET_JAVA}")


@cache
def cores(session: "SparkSession") -> int:
    """How many tasks run at once. Spark Connect has no context to ask, but a range is cut into that many parts."""
    return int(session.range(1 << 16).selectExpr("spark_partition_id() + 1").tail(1)[0][0])


def task_count(session: "SparkSession", size: int, task_bytes: int) -> int:
    """A multiple of the cores, so that none idles while the last tasks run."""
    return cores(session) * (1 + size // (cores(session) * task_bytes))


class Spark:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._started_here = False
        self._is_short_job = False

    def session_for(self, text_bytes: int) -> "SparkSession":
        """For a command whose main work is to read this much."""
        self._is_short_job = text_bytes < SHORT_JOB_BYTES
        return self.session

    @cached_property
    def session(self) -> "SparkSession":
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # only Arrow is used
        from pyspark.errors import PySparkRuntimeError
        from pyspark.sql import SparkSession

        if active := SparkSession.getActiveSession():
            return active
        settings = self._config.spark
        if settings.master.startswith("sc://"):
            return self._connect()
        require_java()
        local = settings.master.startswith("local")
        log.info("Starting Spark on %s", settings.master)
        if python := settings.options.get("spark.pyspark.python"):  # PySpark itself heeds only the variable
            os.environ["PYSPARK_PYTHON"] = str(python)
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        if local:
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        has_tables = any(source.table for source in self._config.sources.values())
        hive = {"spark.sql.catalogImplementation": "hive"} if has_tables else {}
        tuning = SHORT_JOB_JAVA_OPTIONS if self._is_short_job else LONG_JOB_JAVA_OPTIONS
        java = {"spark.driver.defaultJavaOptions": " ".join([*JAVA_OPTIONS, *tuning])}
        defaults = DEFAULT_OPTIONS | java | hive | (LOCAL_OPTIONS if local else {})
        options = defaults | settings.options | REQUIRED_OPTIONS
        builder = SparkSession.builder.master(settings.master).appName(self._config.name).config(map=dict(options))
        try:
            with _executor_variables({} if local else storage.credentials()):
                session = builder.getOrCreate()
        except PySparkRuntimeError as error:
            failure = JobError if local else TransientError
            raise failure(f"Spark did not start: {error}\nIt needs Java 17 or later: {GET_JAVA}") from None
        self._started_here = True
        return session

    def _connect(self) -> "SparkSession":
        """The server has its own executors, Python and credentials. Only SQL options belong to a session."""
        from pyspark.sql import SparkSession

        settings = self._config.spark
        log.info("Connecting to Spark at %s", settings.master.partition(";")[0])  # a token may follow
        defaults = {name: value for name, value in DEFAULT_OPTIONS.items() if name.startswith("spark.sql.")}
        session = SparkSession.builder.remote(settings.master).getOrCreate()
        for name, value in (defaults | settings.options | REQUIRED_OPTIONS).items():
            session.conf.set(name, str(value))
        self._started_here = True
        return session

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task], size: int) -> list[Result]:
        """`work` on each task, on the executors unless the `size` in bytes makes it a small job."""
        if size < SMALL_JOB_BYTES and self._config.spark.master.startswith("local"):
            with ThreadPoolExecutor(cpu_count()) as threads:
                return list(threads.map(work, tasks))
        if not tasks:
            return []
        spark_tasks = min(len(tasks), max(4 * cores(self.session), size // TASK_BYTES))

        def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for number in (number for batch in batches for number in batch["id"].to_pylist()):
                yield pa.record_batch({"id": [number], "result": [pickle.dumps(work(tasks[number]))]})

        done = self.session.range(0, len(tasks), 1, spark_tasks).mapInArrow(run, "id long, result binary").toArrow()
        return list(map(pickle.loads, done.sort_by("id")["result"].to_pylist()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._started_here:
            self.session.stop()
        if error is not None and type(error).__module__.startswith(("pyspark", "py4j")):
            raise TransientError(f"Spark failed, and nothing was committed: {_root_cause(str(error))}") from error


@contextlib.contextmanager
def _executor_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """For a session that starts in the block. They go by a private file: options would show in Java's command line."""
    given = os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell")
    if not variables or "--properties-file" in given:
        yield
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        # JSON's escapes are also those of a Java properties file.
        file.writelines(f"spark.executorEnv.{name}={json.dumps(value)[1:-1]}\n" for name, value in variables.items())
        file.flush()
        os.environ["PYSPARK_SUBMIT_ARGS"] = f"--properties-file {shlex.quote(file.name)} --load-spark-defaults {given}"
        try:
            yield
        finally:
            os.environ["PYSPARK_SUBMIT_ARGS"] = given


def _root_cause(trace: str) -> str:
    causes = re.findall(r"^(?:Caused by: |: )?(?:\w+\.)*\w*(?:Error|Exception|Invalid): (.+)$", trace, re.MULTILINE)
    named = [cause for cause in causes if not cause.startswith("Traceback")]
    return str(named[-1] if named else trace.strip().partition("\n")[0])

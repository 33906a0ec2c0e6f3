"""The daemon that starts Spark's Python workers under a local master. It is Spark's own, on the installed PySpark.

Spark puts a zip of PySpark and a jar first on the workers' path. Each worker then compiles PySpark afresh, and each
task lists the zip again for every package in it: 0.3 s a worker and 0.1 s a task.
"""

import runpy
import sys

if __name__ == "__main__":
    sys.path.sort(key=lambda entry: entry.endswith((".zip", ".jar")))
    runpy.run_module("pyspark.daemon", run_name="__main__")

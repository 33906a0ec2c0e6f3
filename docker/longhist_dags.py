"""The longhist DAGs, for the Airflow in compose.yaml."""

import os

from longhist.dags import build_dags

globals().update(build_dags(os.environ["LONGHIST_CONFIG"]))

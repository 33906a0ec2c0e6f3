import atexit
import os
import shutil
import tempfile

import pytest

# Importing Airflow writes to its home, and takes over logging for every other test too.
os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "WARNING"
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-")
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)


@pytest.fixture
def write_config(tmp_path):
    def write(text="", file="longhist.toml"):
        (tmp_path / file).write_text(f'{text}\n[surfaces]\nfeed = "ads"\n')
        return tmp_path / file

    return write

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from processes import await_death, eventually

from longhist.jobs.local.child_process import LONGHIST

pytestmark = pytest.mark.slow


def test_ctrl_c_stops_all_that_the_demo_started_and_a_rerun_ranks_some_ads(tmp_path):
    with subprocess.Popen([*LONGHIST, "demo", tmp_path], stderr=subprocess.PIPE, text=True) as demo:
        eventually(lambda: any(tmp_path.glob(".longhist/longhist/triggerer.log")))
        started = [process.pid for process in psutil.Process(demo.pid).children(recursive=True)]
        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.communicate()[1]
    assert started
    await_death(started)

    report = json.loads(
        subprocess.run([*LONGHIST, "demo", tmp_path, "--json"], stdout=subprocess.PIPE, check=True).stdout
    )
    assert {run["dag"]: run["state"] for run in report["runs"]} == {
        f"longhist_{name}": "success" for name in ("retrain", "promote", "daily", "click")
    }
    chances = list(report["ranking"]["click_probabilities"].values())
    assert 1 > chances[0] > chances[-1] > 0
    assert Path(report["report"]).is_file()

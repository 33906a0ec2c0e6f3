import contextlib
import random
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from processes import await_death, eventually
from project import crowd

from longhist.jobs.config import load_config
from longhist.jobs.local.stack import local_stack

pytestmark = pytest.mark.slow


def refreshing(airflow):
    """The `longhist refresh` that the scheduler is running, if any."""
    for process in psutil.Process(airflow.servers["scheduler"].process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "--clicks" in process.cmdline():
                return process
    return None


def test_no_click_is_lost_when_the_task_the_scheduler_and_the_triggerer_are_killed(project):
    known, unknown = [f"puid:u{n}" for n in range(170)], [f"puid:stranger{n}" for n in range(30)]
    project.log("log.csv", crowd(len(known)))
    project.load()
    project.serve()
    clicks = (known + unknown) * 5
    random.Random(0).shuffle(clicks)
    store, last_clicked = project.store, {}

    def click(count):
        for user in (clicks.pop() for _ in range(count)):
            last_clicked[user] = datetime.now(UTC)
            store.notify_click(user)

    with local_stack(load_config(project.file)) as stack:
        airflow = stack.airflow
        stack.watch_clicks()

        click(250)
        command = eventually(lambda: refreshing(airflow))
        command.parent().kill()  # the task
        await_death([command.pid])

        click(250)
        eventually(lambda: refreshing(airflow))
        airflow.kill("scheduler")  # with its task
        click(250)
        airflow.start("scheduler")

        airflow.kill("triggerer")
        click(250)
        airflow.start("triggerer")

        def idle():
            ended = all(run["state"] in ("success", "failed") for run in airflow.api.runs("longhist_click"))
            return ended and project.run("status")["pending_clicks"] == 0

        eventually(idle, seconds=400)
        runs = len(airflow.api.runs("longhist_click"))
        time.sleep(20)
        assert len(airflow.api.runs("longhist_click")) == runs
        # The restarted triggerer, and not a run left over, is what serves the next click.
        store.notify_click(known[0])
        eventually(lambda: len(airflow.api.runs("longhist_click")) > runs and idle())

    assert not clicks
    for user, found in project.vectors(known).items():
        assert found.cutoff + timedelta(days=2) >= last_clicked[user], user
    assert not any(project.vectors(unknown).values())

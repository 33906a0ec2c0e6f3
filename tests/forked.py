"""Commands in processes of their own, forked from one that has done the imports, which are most of a command's cost."""

import contextlib
import multiprocessing
import os
import signal
import tempfile

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["longhist.jobs.cli", "longhist.jobs.refresh.refresh", "longhist.model.inference.encoding"]
)


def run_forked(config, command, *arguments, kill_after=None):
    """The exit code and the output. The code is None if the command was still running at `kill_after` seconds."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = CONTEXT.Process(target=_run, args=([command, "--config", str(config), *arguments], output.name))
        process.start()
        process.join(kill_after)
        if was_running := process.is_alive():
            process.kill()
            with contextlib.suppress(ProcessLookupError):  # it has not made its group yet, or was alone in it
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        return None if was_running else process.exitcode, output.read()


def _run(arguments, output):
    from longhist.jobs.cli import main

    os.setsid()
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(file, stream)
    main(arguments)

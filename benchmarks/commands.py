"""Seconds and peak memory of each command, as a process, on simulated logs and on ten times the users."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import click
import psutil

from longhist.jobs.local.servers import local_redis
from longhist.jobs.simulation import simulate

LONGHIST = [sys.executable, "-m", "longhist.jobs.cli"]


def measured(command: list[str], folder: Path) -> tuple[dict[str, float], str]:
    """Memory is that of the whole tree of processes, Spark's included."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.02)
        if process.returncode:
            raise click.ClickException(f"{' '.join(command)} exited with {process.returncode}")
        output.seek(0)
        return {"seconds": round(time.perf_counter() - start, 2), "mb": round(peak / 1e6)}, output.read()


def day_of_commands(folder: Path, users: int, mean_events: int, seed: int) -> dict[str, dict[str, float]]:
    made, figures = simulate(folder, users=users, days=30, mean_events=mean_events, seed=seed), {}

    def run(name: str, *arguments: str) -> dict[str, str]:
        figures[name], output = measured([*LONGHIST, *name.split(), *arguments, "--json"], folder)
        report: dict[str, str] = json.loads(output)
        return report

    with local_redis(folder) as url:
        settings = (
            f'[redis]\nurl = "{url}"\n[model]\nsize = "tiny"\nfinetune_epochs = 1\n[evaluate]\nextra_vector_ages = []\n'
        )
        (folder / "longhist.toml").write_text(made.config + settings)
        run("ingest")
        run("merge")
        trained = run("train")
        version = trained["model_version"]
        # A little earlier, so that the refresh has users to encode.
        earlier = ["--cutoff", (made.end - timedelta(days=2, hours=3)).isoformat()]
        run("encode", "--model", version, *earlier)
        run("promote", version, *earlier)
        for name in ("publish", "plan --full", "refresh --full", "refresh --clicks", "status", "audit"):
            run(name)
        run("predict", "--model", version, "--from", trained["trained_until"], "--out", "predictions.parquet")
        run("evaluate", "--model", version)
        run("backfill", "--from", f"{made.start:%F}", "--to", f"{made.start:%F}", "--no-refresh")
        run("export", version, "export")
        run("inspect", "puid:1")
        run("forget", "puid:1")
        run("upkeep")
    return figures


@click.command(help=__doc__)
@click.option("--users", default=3000, help="In the smaller run.")
@click.option("--mean-events", default=100)
@click.option("--seed", default=21)
def main(users: int, mean_events: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        start_up = {
            name: min(measured(command, Path(scratch))[0]["seconds"] for _ in range(5))
            for name, command in [
                ("--help", [*LONGHIST, "--help"]),
                ("import longhist.featurestore", [sys.executable, "-c", "import longhist.featurestore"]),
            ]
        }
        small, large = (day_of_commands(Path(scratch, str(n)), n, mean_events, seed) for n in (users, 10 * users))
    growth = {name: round(large[name]["mb"] / small[name]["mb"], 2) for name in small}
    print(json.dumps({"start_up": start_up, users: small, 10 * users: large, "memory_growth": growth}))


if __name__ == "__main__":
    main()

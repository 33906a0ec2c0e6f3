"""What `encode` costs the host of a GPU, at the paper's size: from timelines on disk to vectors on disk.

The meta device stands in for the GPU, so this needs none. Everything else is the command's own code, with its workers.
The targets are a million tokens a CPU second, and 0.1 microseconds a token on the thread that feeds the device.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import click
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from longhist.jobs.config import Config, load_config
from longhist.jobs.refresh.cutoffs import Run
from longhist.jobs.refresh.encode import encode_listed
from longhist.jobs.refresh.triage import Triage, triage
from longhist.jobs.simulation import simulate
from longhist.jobs.training.settings import blueprint
from longhist.jobs.warehouse import Warehouse, slots
from longhist.model import transfer
from longhist.model.fast.apply import apply_compiled_layers
from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inference.runner import GPU_BATCH_TOKENS
from longhist.model.inputs.history import to_micros
from longhist.model.manifest import SIZES
from longhist.model.network import Model
from longhist.model.training.census import count_population

TOKENS = 6_000_000


class Launches(TorchDispatchMode):
    """Takes out the time that meta kernels spend on shapes. What is left of a call stands for a launch."""

    def __init__(self) -> None:
        super().__init__()
        self.count, self.seconds = 0, 0.0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        start = time.thread_time()
        if function is torch.ops.aten.copy_.default and arguments[1].is_meta:  # a download
            result = arguments[0].zero_()
        else:
            result = function(*arguments, **keywords or {})
            if not (isinstance(result, tuple | list) or getattr(result, "is_meta", False)):
                return result  # a copy into a pinned buffer, which is real work
        self.count, self.seconds = self.count + 1, self.seconds + time.thread_time() - start
        return result


def simulated_project(folder: Path, users: int, mean_events: int, seed: int) -> Path:
    made = simulate(folder, users=users, days=30, mean_events=mean_events, seed=seed, file_format="parquet")
    (folder / "longhist.toml").write_text(made.config)
    for command in ("ingest", "merge"):
        subprocess.run(
            [sys.executable, "-m", "longhist.jobs.cli", command], cwd=folder, check=True, capture_output=True
        )
    return folder / "longhist.toml"


def encoder_on_meta(config: Config, warehouse: Warehouse, meta_seconds: list[float]) -> BatchEncoder:
    manifest = replace(blueprint(config), size=SIZES["paper"])
    with torch.device("meta"):
        model = Model(manifest)
    model.population = count_population(warehouse.timelines.pin().scan([(0, slots.SLOTS // 4)]), manifest)
    apply_compiled_layers(model.offline, torch.bfloat16)
    plan = model.offline.planner

    def planner(*arguments: object) -> object:
        with Launches() as launches:  # a mode holds for one thread
            planned = plan(*arguments)
        meta_seconds.append(launches.seconds)
        return planned

    model.offline.planner = planner
    model.offline.run_block = lambda _block, x_KD, queries, _attend: x_KD[queries]  # a GPU's is one compiled call
    encoder = BatchEncoder(model, ())
    encoder.runner.batch_tokens = GPU_BATCH_TOKENS
    return encoder


def measure(config: Config, scratch: Path) -> dict[str, object]:
    # Timelines are read from the project, and all that is written goes elsewhere.
    warehouse = Warehouse(config.model_copy(update={"warehouse": str(scratch / "written")}))
    warehouse.timelines = Warehouse(config).timelines
    encoder = encoder_on_meta(config, warehouse, in_workers := list[float]())
    cutoff, pinned = to_micros(datetime.now(UTC) - encoder.manifest.lag), warehouse.timelines.pin()

    def encode_as(version: str, ranges: slots.Ranges, repeats: int = 1) -> dict[str, float]:
        replace(encoder.manifest, model_version=version).write(folder := Path(tempfile.mkdtemp(dir=scratch)))
        run = Run({warehouse.models.add(folder).model_version: cutoff}, pinned.version, full=True)
        in_workers.clear()

        def again_and_again(*arguments: object) -> Iterator[Triage]:
            return chain.from_iterable(triage(*arguments) for _ in range(repeats))

        with Launches() as launches, mock.patch("longhist.jobs.refresh.encode.triage", again_and_again):
            everyone, feeding = time.process_time(), time.thread_time()
            report = encode_listed(config, warehouse, run, ranges, SimpleNamespace(of=lambda _: encoder))
            everyone = time.process_time() - everyone - launches.seconds - sum(in_workers)
            feeding = time.thread_time() - feeding - launches.seconds
        return {
            "users": report.encoded,
            "tokens": report.tokens,
            "tokens_per_cpu_second": round(report.tokens / everyone),
            "feeding_thread_us_per_token": round(1e6 * feeding / report.tokens, 3),
            "operations_per_full_batch": round(launches.count * GPU_BATCH_TOKENS / report.tokens),
        }

    # A real shard is far longer than these timelines, so they are read several times over. The first time stands apart:
    # it meets only new texts, and is over before the workers have settled.
    encode_as("imports", [(0, slots.SLOTS // 64)])
    first = encode_as("first", slots.ALL)
    steady = encode_as("steady", slots.ALL, repeats=max(1, round(TOKENS / first["tokens"])))
    return steady | {
        "first_time_tokens_per_cpu_second": first["tokens_per_cpu_second"],
        "ratios_to_targets": {
            "host": round(steady["tokens_per_cpu_second"] / 1e6, 2),
            "feeding_thread": round(0.1 / steady["feeding_thread_us_per_token"], 2),
        },
    }


@click.command(help=__doc__)
@click.option("--config", "files", multiple=True, type=Path, help="A merged project, in place of simulated logs.")
@click.option("--users", default=600)
@click.option("--mean-events", default=1200)
@click.option("--seed", default=31)
def main(files: tuple[Path, ...], users: int, mean_events: int, seed: int) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(transfer, "_pinned_like", lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype)),
        mock.patch.object(transfer, "_event_after_queued_work", return_value=None),
    ):
        for file in files or [simulated_project(Path(scratch), users, mean_events, seed)]:
            print(json.dumps(measure(load_config(file), Path(tempfile.mkdtemp(dir=scratch)))))


if __name__ == "__main__":
    main()

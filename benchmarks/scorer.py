"""`Scorer.score` at the paper's size, on a full window and 500 candidates, beside the plain model.

A *first* request finds nothing in the cache of keys and values; a *returning* one comes a page view after the user's
last. The plain model runs every layer over the whole window. Weights are random, which does not change the work done.
"""

import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import torch
from requests_to_score import made_up_visits, manifest_of

from longhist.model import Scorer, weights
from longhist.model.fast.precision import find_device, precisions_for
from longhist.model.inference.catalog import Catalog
from longhist.model.manifest import SIZES
from longhist.model.network import Model

WARM_UP = 5


def plain_in_bf16(folder: Path, device: torch.device) -> Scorer:
    model = weights.load(folder, device, weights.FOR_SCORING)
    assert model.runtime is not None
    for block in model.runtime.blocks:
        for layer in block.children():
            if isinstance(layer, torch.nn.Linear):
                layer.bfloat16()
        block.forward = torch.autocast(device.type, torch.bfloat16)(block.forward)
    return Scorer(model, Catalog(), ())


def milliseconds(
    scorer: Scorer, requests: Sequence[tuple[Any, ...]], candidates: Any, seconds: float
) -> dict[str, float]:
    waits, cpu = list[float](), list[float]()
    for request in requests:
        start, start_cpu = time.perf_counter(), time.process_time()
        scorer.score(*request, candidates)
        waits.append(time.perf_counter() - start)
        cpu.append(time.process_time() - start_cpu)
        if sum(cpu[WARM_UP:]) > seconds:
            break
    p50, p99 = np.percentile(waits[WARM_UP:], [50, 99]) * 1000
    figures = {"p50_ms": p50, "p99_ms": p99, "cpu_p50_ms": np.median(cpu[WARM_UP:]) * 1000}
    return {name: round(value, 1) for name, value in figures.items()} | {"requests": len(waits) - WARM_UP}


@click.command(help=__doc__)
@click.option("--candidates", default=500)
@click.option("--seconds", default=2.0, help="The CPU time that each case is timed for, at most.")
@click.option("--device", default="cpu")
@click.option("--threads", default=1)
def main(candidates: int, seconds: float, device: str, threads: int) -> None:
    torch.set_num_threads(threads)
    manifest, visits = manifest_of(replace(SIZES["paper"], offline_layers=1)), made_up_visits(candidates)
    vector = np.random.default_rng(0).standard_normal(manifest.width, np.float32)
    found = SimpleNamespace(vector=vector, model_version=manifest.model_version)
    requests = [(found, visits.events[user], context) for user, context in visits.requests]
    with tempfile.TemporaryDirectory() as scratch:
        weights.save(Model(manifest), manifest, folder := Path(scratch))
        uncached = Scorer.load(folder, device=device, cache_bytes=0)
        embedded = uncached.embed(visits.ads)
        cases = {
            "first": (uncached, embedded),
            "returning": (Scorer.load(folder, device=device), embedded),
            "first_embedding_its_candidates": (uncached, visits.ads),
            "plain_bf16": (plain_in_bf16(folder, find_device(device)), embedded),
            "plain_fp32": (Scorer.load(folder, device=device, plain=True), embedded),
        }
        figures = {name: milliseconds(scorer, requests, ads, seconds) for name, (scorer, ads) in cases.items()}
    print(json.dumps({"precision": precisions_for(manifest, find_device(device))[0], "threads": threads} | figures))


if __name__ == "__main__":
    main()

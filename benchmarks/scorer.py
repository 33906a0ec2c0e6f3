"""`Scorer.score` at the paper's size, on a full buffer and 500 candidates, beside the plain model.

The plain model runs every layer over the whole window, in bf16 and in fp32: a CPU without bf16 is faster in fp32.
All three read the same mappings. Weights are random, which does not change the work done.
"""

import json
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import pyarrow.parquet as pq
import torch

from longhist.jobs.simulation import simulate
from longhist.jobs.simulation.behaviour import SURFACES
from longhist.model import Scorer, weights
from longhist.model.fast.precision import find_device, precisions_for
from longhist.model.inference.catalog import Catalog
from longhist.model.manifest import SIZES, Manifest
from longhist.model.network import Model


def made_up_requests(folder: Path, scorer: Scorer, count: int, candidates: int, seed: int) -> list[tuple[Any, ...]]:
    simulate(folder, users=40, days=30, seed=seed, file_format="parquet")
    rows = pq.read_table(folder / "logs/events").sort_by([("uniq_id", "ascending"), ("timestamp", "ascending")])
    events, rng, requests = rows.to_pylist(), np.random.default_rng(seed), []
    ads = [{name: e[name] for name in ("item_id", "text", "item_features")} for e in events if e["item_features"]]
    for start in rng.integers(len(events) - scorer.max_recent_events, size=count):
        recent = [event | {"clicked": rng.random() < 0.1} for event in events[start : start + scorer.max_recent_events]]
        found = SimpleNamespace(vector=rng.standard_normal(1024, np.float32), model_version=scorer.model_version)
        context = {"timestamp": datetime.now(UTC), "query": recent[-1]["text"], "page": "results", "device": "phone"}
        requests.append((found, recent, context, [ads[index] for index in rng.integers(len(ads), size=candidates)]))
    return requests


def plain_in_bf16(folder: Path, device: torch.device) -> Scorer:
    model = weights.load(folder, device, weights.FOR_SCORING)
    assert model.runtime is not None
    model.runtime.bfloat16()
    model.runtime.forward = torch.autocast(device.type, torch.bfloat16)(model.runtime.forward)
    for norm in model.runtime.modules():
        if isinstance(norm, torch.nn.RMSNorm):
            norm.float()
    return Scorer(model, Catalog(), ())


def milliseconds(call: Callable[..., object], requests: list[tuple[Any, ...]], seconds: float) -> dict[str, float]:
    call(*requests[0])
    waits: list[float] = []
    for request in requests:
        start = time.perf_counter()
        call(*request)
        waits.append(time.perf_counter() - start)
        if sum(waits) > seconds:
            break
    p50, p99 = np.percentile(waits, [50, 99]) * 1000
    return {"p50_ms": round(p50, 1), "p99_ms": round(p99, 1), "requests": len(waits)}


@click.command(help=__doc__)
@click.option("--candidates", default=500)
@click.option("--requests", "count", default=300)
@click.option("--seconds", default=15.0, help="The most that each scorer is timed for.")
@click.option("--device", default="cpu")
@click.option("--seed", default=5)
def main(candidates: int, count: int, seconds: float, device: str, seed: int) -> None:
    surfaces = {name: surface.kind for name, surface in SURFACES.items()}
    manifest = Manifest(surfaces=surfaces, target_surface="search_ads", lag=timedelta(days=2), size=SIZES["paper"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        weights.save(Model(manifest), manifest, folder)
        ours = Scorer.load(folder, device=device)
        requests = made_up_requests(Path(scratch), ours, count, candidates, seed)
        embedded = [(*request[:3], ours.embed(request[3])) for request in requests]
        figures = {
            "longhist": milliseconds(ours.score, requests, seconds),
            "longhist_embedded_ahead": milliseconds(ours.score, embedded, seconds),
            "plain_bf16": milliseconds(plain_in_bf16(folder, find_device(device)).score, requests, seconds),
            "plain_fp32": milliseconds(Scorer.load(folder, device=device, plain=True).score, requests, seconds),
        }
    ratios = {
        f"against_{peer}": round(figures[peer]["p50_ms"] / figures["longhist"]["p50_ms"], 2)
        for peer in ("plain_bf16", "plain_fp32")
    }
    precision = precisions_for(manifest, find_device(device))[0]
    print(json.dumps({"precision": precision, "threads": torch.get_num_threads()} | figures | ratios))


if __name__ == "__main__":
    main()

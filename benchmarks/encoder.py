"""The paper-size encoder beside stock_encoder.py, on the same history lengths.

Our time includes the tokenizer; the peer's is the layers alone. Weights are random, which costs the same.
Without --command it needs only what model/ imports.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inputs.history import EVENT_SCHEMA, Timelines
from longhist.model.manifest import SIZES, Manifest
from longhist.model.network import Model
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import batches
from longhist.model.training.loop import ALL_TIME
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe
from longhist.model.training.stepper import Stepper

MANIFEST = Manifest(
    surfaces={"feed": "ads", "query": "organic"}, target_surface="feed", lag=timedelta(2), size=SIZES["paper"]
)


def lengths_of(shape: str, tokens: int, rng: np.random.Generator) -> list[int]:
    """`mix` is the simulator's law for 1.3 tokens an event; `short` has KuaiRand's mean of 18 tokens."""
    if shape.isdigit():
        return [int(shape)] * max(1, tokens // int(shape))
    mean, skew = {"mix": (1.3 * (0.6 * 1200 + 0.4 * 550), 1.0), "short": (18, 0.9)}[shape]
    count = max(2, round(tokens / mean))
    # Evenly spaced quantiles, so that a few users stand for the whole law.
    quantiles = torch.special.ndtri(torch.tensor((np.arange(count) + rng.uniform(0.3, 0.7, count)) / count)).numpy()
    return rng.permutation((mean * np.exp(skew * quantiles - skew**2 / 2)).clip(2, 8192).astype(int)).tolist()


def histories_of(lengths: list[int], rng: np.random.Generator) -> Timelines:
    """Exactly these many tokens each, with three events in ten an ad."""
    rows = []
    for user, length in enumerate(lengths):
        ads = length * 3 // 13
        for number, is_ad in enumerate(rng.permutation(length - ads) < ads):
            item, time = int(rng.integers(50_000)), 1_700_000_000_000_000 + number * 600_000_000
            row = {"user": str(user), "timestamp": time, "surface": "feed" if is_ad else "query", "device": "phone"}
            row |= {"item_id": str(item), "text": f"word{item % 997} word{item % 89} word{item % 4001}"}
            rows.append(row | {"clicked_at": time if is_ad and item % 10 == 0 else None})
    return Timelines.from_events(pa.Table.from_pylist(rows, EVENT_SCHEMA))


def encoding(histories: Timelines, device: torch.device) -> tuple[float, str]:
    encoder = BatchEncoder(Model(MANIFEST).requires_grad_(False).to(device))
    # On a GPU the first batches compile kernels, and check them.
    encoder.encode(histories if device.type == "cuda" else histories_of([256], np.random.default_rng(0)))
    start = time.perf_counter()
    encoder.encode(histories)
    return time.perf_counter() - start, encoder.runner.precision


def as_command(histories: Timelines) -> tuple[float, int]:
    """Seconds and peak kilobytes of `longhist encode`, from its start to vectors on disk, with default settings."""
    with tempfile.TemporaryDirectory() as folder:
        longhist, events = [sys.executable, "-m", "longhist.jobs.cli"], histories.events
        log = events.select(["user", "timestamp", "surface", "device", "item_id", "text"])
        log = log.rename_columns({"user": "puid"}).append_column("clicked", events["clicked_at"].is_valid())
        parquet.write_table(log, f"{folder}/log.parquet")
        surfaces = "".join(f'{name} = "{kind}"\n' for name, kind in MANIFEST.surfaces.items())
        Path(folder, "longhist.toml").write_text(f'[surfaces]\n{surfaces}[sources.log]\npath = "log.parquet"\n')
        for command in (["ingest"], ["merge"], ["train", "--untrained"]):
            done = subprocess.run([*longhist, *command, "--json"], cwd=folder, check=True, capture_output=True)
        encode, start = ["encode", "--json", "--model", json.loads(done.stdout)["model_version"]], time.perf_counter()
        with subprocess.Popen([*longhist, *encode], cwd=folder, stdout=subprocess.PIPE) as process:
            report, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    assert report["tokens"] == histories.tokens(MANIFEST.surfaces).sum()
    return seconds, usage.ru_maxrss


def training(histories: Timelines, device: torch.device) -> tuple[float, str]:
    """Pre-training steps, with the losses and Adam, which the peer leaves out."""
    rng, recipe = np.random.default_rng(0), Recipe()
    stepper = Stepper(Pretraining(Backbone(MANIFEST), MANIFEST).to(device), MANIFEST, recipe, device)
    warm_up = histories if device.type == "cuda" else histories_of([64], rng)
    for corpus in (warm_up, histories):
        start = time.perf_counter()
        for batch in batches(lambda _, corpus=corpus: [corpus], MANIFEST, ALL_TIME, recipe.batch_tokens, rng):
            stepper.step(batch, recipe.learning_rate, rng)
    return time.perf_counter() - start, str(stepper.dtype).removeprefix("torch.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="mix, short, or a number of tokens for every user")
    parser.add_argument("--tokens", type=int, default=8192, help="about how many in all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--train", action="store_true", help="forward and backward")
    parser.add_argument("--command", type=int, metavar="TOKENS", help="also time `longhist encode`, on about so many")
    parser.add_argument("--peers", nargs="*", default=["causal", "onnx"], help="onnx, or a peer of stock_encoder.py")
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    lengths = lengths_of(args.shape, args.tokens, rng)
    command = {}
    if args.command:  # first, since a child starts with its parent's peak memory
        many = lengths * round(args.command / sum(lengths))
        seconds, peak = as_command(histories_of(many, rng))
        command = {"tokens": sum(many), "tokens_per_second": round(sum(many) / seconds), "peak_kb": peak}
    seconds, precision = (training if args.train else encoding)(histories_of(lengths, rng), torch.device(args.device))
    rates, peak = {"longhist": sum(lengths) / seconds}, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for peer in args.peers:
        script, options = (
            "stock_encoder.py",
            [f"--peer={peer}", f"--device={args.device}", *["--backward"] * args.train],
        )
        if peer == "onnx":
            script, options = "onnx_encoder.py", []
        stock = [sys.executable, Path(__file__).with_name(script), *map(str, lengths), *options]
        rates[peer] = json.loads(subprocess.check_output(stock))["tokens_per_second"]
    report = {"shape": args.shape, "users": len(lengths), "tokens": sum(lengths), "precision": precision}
    report |= {"tokens_per_second": {name: round(rate) for name, rate in rates.items()}, "peak_kb": peak}
    report["ratios"] = {peer: round(rates["longhist"] / rates[peer], 2) for peer in args.peers}
    if command:
        ratios = {peer: round(command["tokens_per_second"] / rates[peer], 2) for peer in args.peers}
        report["command"] = command | {"ratios": ratios}
    print(json.dumps(report))


if __name__ == "__main__":
    main()

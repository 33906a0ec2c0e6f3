"""The whole `longhist encode`, or a training step, at the paper's size, beside the fastest peer on the same lengths.

Our time runs from the start of a process to vectors on disk. A peer's is its layers alone. Weights are random, which
costs the same as long as training leaves the heads' gains, and so their bands, about where they start.
With --files or --train it needs only what model/ imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyarrow import parquet

from longhist.model import weights
from longhist.model.fast.linear import KERNELS, to_uint8
from longhist.model.inputs.history import EVENT_SCHEMA, TIME, Timelines
from longhist.model.manifest import SIZES, Manifest
from longhist.model.network import Model
from longhist.model.training.backbone import Backbone
from longhist.model.training.batches import batches
from longhist.model.training.loop import ALL_TIME
from longhist.model.training.pretraining import Pretraining
from longhist.model.training.recipe import Recipe
from longhist.model.training.stepper import Stepper
from longhist.model.workers import in_parallel, workers_for

MANIFEST = Manifest(
    surfaces={"feed": "ads", "query": "organic"}, target_surface="feed", lag=timedelta(2), size=SIZES["paper"]
)
LONGHIST = [sys.executable, "-m", "longhist.jobs.cli"]
HERE = Path(__file__).resolve().parent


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
    is_ad = [rng.permutation(length - length * 3 // 13) < length * 3 // 13 for length in lengths]
    user = np.repeat(np.arange(len(lengths)), list(map(len, is_ad)))
    times = 1_700_000_000_000_000 + (np.arange(len(user)) - np.searchsorted(user, user)) * 600_000_000
    is_ad, item = np.concatenate(is_ad), rng.integers(50_000, size=len(user))
    titles = pa.array(f"word{each % 997} word{each % 89} word{each % 4001}" for each in range(50_000))
    columns = {
        "user": pc.cast(user, pa.string()),
        "timestamp": pa.array(times, TIME),
        "surface": pc.if_else(is_ad, "feed", "query"),
        "device": pa.repeat("phone", len(user)),
        "item_id": pc.cast(item, pa.string()),
        "text": titles.take(item),
        "clicked_at": pa.array(times, TIME, mask=~is_ad | (item % 10 > 0)),
    }
    absent = {field.name: pa.nulls(len(user), field.type) for field in EVENT_SCHEMA}
    return Timelines.from_events(pa.table(absent | columns, EVENT_SCHEMA))


def encode_command(folder: Path, lengths: list[int], copies: int, rng: np.random.Generator) -> list[str | Path]:
    """Fills a warehouse with so many users of each length."""
    events = histories_of(lengths * copies, rng).events
    log = events.select(["user", "timestamp", "surface", "device", "item_id", "text"])
    log = log.rename_columns({"user": "puid"}).append_column("clicked", events["clicked_at"].is_valid())
    parquet.write_table(log, folder / "log.parquet")
    surfaces = "".join(f'{name} = "{kind}"\n' for name, kind in MANIFEST.surfaces.items())
    (folder / "longhist.toml").write_text(f'[surfaces]\n{surfaces}[sources.log]\npath = "log.parquet"\n')
    for command in (["ingest"], ["merge"], ["train", "--untrained"]):
        done = subprocess.run([*LONGHIST, *command, "--json"], cwd=folder, check=True, capture_output=True)
    return [*LONGHIST, "encode", "--json", "--model", json.loads(done.stdout)["model_version"]]


def encode_files_command(folder: Path, lengths: list[int], copies: int, rng: np.random.Generator) -> list[str | Path]:
    """Writes one file of timelines, which is read so many times."""
    events = histories_of(lengths, rng).events
    hashes = pa.array(rng.integers(2**62, size=len(events)))
    events = events.append_column("key", hashes).append_column("content", hashes)
    events = events.append_column("impression_id", pa.nulls(len(events), pa.string()))
    parquet.write_table(events, folder / "timelines.parquet", compression="zstd")
    weights.save(Model(MANIFEST), MANIFEST, folder / "model")
    return [sys.executable, HERE / "encode_files.py", "model", *["timelines.parquet"] * copies]


def timed(command: list[str | Path], folder: Path) -> dict[str, float | str]:
    """Start-up lasts until the command names its precision."""
    start, ready, precision, log = time.perf_counter(), 0.0, "", ""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            log += line
            if "Encoding with" in line:
                ready, precision = time.perf_counter(), line.split()[-1]
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(log)
    print("".join(line for line in log.splitlines(keepends=True) if "% done" not in line), end="", file=sys.stderr)
    return {
        "precision": precision,
        "tokens": json.loads(output)["tokens"],
        "seconds": round(seconds, 2),
        "start_up_seconds": round(ready - start, 2),
        "start_up_share": round((ready - start) / seconds, 2),
        "peak_mb": usage.ru_maxrss // 1000,
    }


def hardware_limit(precision: str, device: torch.device, *, train: bool) -> dict[str, float]:
    """The rate if the layers' matrix products ran as fast as the fastest of them can, and all else took no time."""
    width, layers, rows = MANIFEST.size.width, MANIFEST.size.offline_layers, 2048 if device.type == "cpu" else 65_536
    x_TI, weight_OI = torch.randn(rows, 4 * width, device=device), torch.randn(width, 4 * width, device=device)
    if precision == "int8":
        codes_TI, *scales = to_uint8(x_TI)
        product = partial(KERNELS["int8"](weight_OI).multiply, codes_TI.contiguous(), *scales)
    elif precision == "fp8":
        fp8, one = torch.float8_e4m3fn, torch.ones((), device=device)
        product = partial(torch._scaled_mm, x_TI.to(fp8), weight_OI.to(fp8).T, one, one, out_dtype=torch.bfloat16)
    else:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        product = partial(torch.mm, x_TI.to(dtype), weight_OI.to(dtype).T)
    peak = 8 * rows * width**2 / min(timeit.repeat(lambda: product()[0, 0].item(), number=1, repeat=12))
    # A layer has 12 squares of weights. Encoding needs only 2 of the last layer's, for keys and values.
    operations = 2 * width**2 * (3 * 12 * layers if train else 12 * (layers - 1) + 2)
    return {"peak_giga_ops": round(peak / 1e9), "tokens_per_second": round(peak / operations)}


def peer_rate(peer: str, lengths: list[int], device: str, *, train: bool) -> float:
    command = [HERE / "stock_encoder.py", f"--peer={peer}", f"--device={device}", *["--backward"] * train]
    command = [HERE / "onnx_encoder.py"] if peer == "onnx" else command
    return json.loads(subprocess.check_output([sys.executable, *command, *map(str, lengths)]))["tokens_per_second"]


def training(histories: Timelines, device: torch.device) -> dict[str, float | str]:
    """Pre-training steps, with the losses, weights in fp32 and Adam, all of which the peer leaves out."""
    rng, recipe = np.random.default_rng(0), Recipe()
    stepper = Stepper(Pretraining(Backbone(MANIFEST), MANIFEST).to(device), MANIFEST, recipe, device)
    # The last pass is timed. Those before it make Adam's state, compile, and reach the peak of memory.
    for corpus in (histories if device.type == "cuda" else histories_of([64], rng), histories, histories):
        start = time.perf_counter()
        epoch = batches(lambda _, corpus=corpus: [corpus], MANIFEST, ALL_TIME, recipe.batch_tokens, rng)
        for batch in in_parallel(lambda batch: stepper.prepare(batch, rng), epoch, workers_for(device)):
            _, losses = stepper.step(batch, recipe.learning_rate)
        losses.result()  # it waits for the device
    return {
        "precision": "bf16" if stepper.dtype == torch.bfloat16 else "fp32",
        "tokens": int(histories.tokens(MANIFEST.surfaces).sum()),
        "seconds": round(time.perf_counter() - start, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="mix, short, or a number of tokens for every user")
    parser.add_argument("--tokens", type=int, default=8192, help="about how many the peers run on")
    parser.add_argument("--copies", type=int, default=10, help="the command has this many users of each length")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--train", action="store_true", help="time pre-training steps, and a peer's backward pass too")
    parser.add_argument("--files", action="store_true", help="time encode_files.py, which needs no Delta")
    parser.add_argument("--peers", nargs="+", default=["causal", "onnx"], choices=["causal", "sdpa", "flex", "onnx"])
    parser.add_argument("--seed", type=int, default=11)
    args = parser.parse_args()

    rng, device = np.random.default_rng(args.seed), torch.device(args.device)
    lengths = lengths_of(args.shape, args.tokens, rng)
    if args.train:
        ours = training(histories_of(lengths, rng), device)
    else:
        with tempfile.TemporaryDirectory() as name:
            command = (encode_files_command if args.files else encode_command)(Path(name), lengths, args.copies, rng)
            ours = timed([*command, f"--device={args.device}"], Path(name))
        assert ours["tokens"] == args.copies * sum(lengths)
    rate, limit = ours["tokens"] / ours["seconds"], hardware_limit(ours["precision"], device, train=args.train)
    torch.cuda.empty_cache()
    peers = {peer: round(peer_rate(peer, lengths, args.device, train=args.train)) for peer in args.peers}

    best = max(peers.values())
    report = {"work": "train" if args.train else "encode", "shape": args.shape, "ratio": round(rate / best, 2)}
    if not args.train:
        report["ratio_once_started"] = round(ours["tokens"] / (ours["seconds"] - ours["start_up_seconds"]) / best, 2)
    report["ratio_at_hardware_limit"] = round(limit["tokens_per_second"] / best, 2)
    print(json.dumps(report | {"longhist": {"tokens_per_second": round(rate)} | ours, "peers": peers, "limit": limit}))


if __name__ == "__main__":
    main()

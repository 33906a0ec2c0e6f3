"""`Scorer.score` at the paper's size, on a full window and 500 candidates, beside ONNX Runtime's int8 layers.

A *first* request finds nothing in the cache of keys and values; a *returning* one comes a page view after the user's
last. The peer runs the layers alone: it reads no events and scores no candidates. The cases take turns, a few requests
each, so that a change in the machine's speed falls on all alike. Weights are random, which does not change the work.
"""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import torch
from onnx_encoder import runtime_layers, seconds_of
from requests_to_score import Visits, made_up_visits, model_of

from longhist.model import Scorer, weights
from longhist.model.fast.precision import precisions_for
from longhist.model.inference.catalog import Catalog
from longhist.model.manifest import SIZES
from longhist.model.network import Model

CPU = torch.device("cpu")
REQUESTS_PER_TURN = 10
CLICK_ROWS = (1_000, 4_000, 16_000)

Call = Callable[[], object]


def requests(scorer: Scorer, found: object, visits: Visits, candidates: Any, *, returning: bool) -> Iterator[Call]:
    """If `returning`, each user's first request is made here, where it is not timed."""
    last_user = None
    for user, context in cycle(visits.requests):
        request = partial(scorer.score, found, visits.events[user], context, candidates)
        if returning and user != last_user:
            request()
        else:
            yield request
        last_user = user


def layers_alone(model: Model, scorer_requests: Iterator[Call]) -> Iterator[Call]:
    """What the peer does: each request's pass through the layers, from input tokens that were made beforehand."""
    assert model.runtime is not None
    run_layers, passes = model.runtime.run_layers, list[Call]()

    def note(*arguments: Any) -> Any:
        passes.append(torch.inference_mode()(partial(run_layers, *arguments)))
        return run_layers(*arguments)

    model.runtime.run_layers = note
    for request in scorer_requests:
        request()
    model.runtime.run_layers = run_layers
    return cycle(passes)


def products_alone(model: Model) -> Call:
    """The least that any request costs: one token through the layers' matrix products, which reads every weight."""
    assert model.runtime is not None
    blocks, width = model.runtime.run_layers.blocks, model.manifest.size.width
    first, narrow, wide = (torch.randn(1, size) for size in (model.manifest.size.input_width, width, 4 * width))
    products = [(fast.query_key_value, narrow if depth else first) for depth, fast in enumerate(blocks)]
    products += [pair for b in model.runtime.blocks for pair in ((b.out, narrow), (b.up, narrow), (b.down, wide))]
    return torch.inference_mode()(lambda: [layer(token) for layer, token in products])


def in_turns(cases: dict[str, Iterator[Call]], turns: int) -> dict[str, list[float]]:
    """Milliseconds. A turn's first call is left out, since the case before it had the processor's caches."""
    waits = defaultdict(list)
    for _ in range(turns):
        for name, calls in cases.items():
            waits[name] += [1e3 * seconds_of(call) for call in islice(calls, 1 + REQUESTS_PER_TURN)][1:]
    return waits


def with_click_rows(scorer: Scorer, candidates: Any, context: dict[str, Any], rows: int) -> float:
    """Milliseconds for a buffer that is half impressions and half separate clicks on them."""
    shown = [
        {"timestamp": context["timestamp"] - 1000 * (1 + number), "surface": "search_ads", "event_id": f"e{number}"}
        for number in range(rows)
    ]
    clicks = [{"timestamp": event["timestamp"] + 1, "impression_id": event["event_id"]} for event in shown]
    request = partial(scorer.score, None, shown + clicks, context, candidates)
    return round(1e3 * statistics.median(seconds_of(request) for _ in range(5)), 1)


def report(name: str, waits: Sequence[float], peer: float) -> None:
    p50, p99 = np.percentile(waits, [50, 99])
    figures = {"p50_ms": p50, "p99_ms": p99, "times_the_peer": p50 / peer}
    print(json.dumps({"case": name} | {key: round(value, 2) for key, value in figures.items()}), flush=True)


@click.command(help=__doc__)
@click.option("--candidates", default=500)
@click.option("--turns", default=20, help=f"Each case has this many, of {REQUESTS_PER_TURN} requests.")
@click.option("--threads", default=1)
def main(candidates: int, turns: int, threads: int) -> None:
    torch.set_num_threads(threads)
    visits = made_up_visits(candidates)
    model = model_of(replace(SIZES["paper"], offline_layers=0), visits)
    vector = np.random.default_rng(0).standard_normal(model.manifest.width, np.float32)
    found = SimpleNamespace(vector=vector, model_version=model.manifest.model_version)
    with tempfile.TemporaryDirectory() as scratch:
        weights.save(model, model.manifest, folder := Path(scratch))
        cold, warm = (weights.load(folder, CPU, weights.FOR_SCORING) for _ in range(2))
        uncached, cached, plain = (
            Scorer(cold, Catalog(), cache_bytes=0),
            Scorer(warm, Catalog()),
            Scorer(model, Catalog(), ()),
        )
        embedded = uncached.embed(visits.ads)
        first = partial(requests, uncached, found, visits, returning=False)
        cases = {
            "peer: the layers alone": cycle([runtime_layers(threads)]),
            "first": first(embedded),
            "returning": requests(cached, found, visits, embedded, returning=True),
            "first, embedding its candidates": first(visits.ads),
            "first: the layers alone": layers_alone(cold, islice(first(embedded), REQUESTS_PER_TURN)),
            "one token: the matrix products alone": cycle([products_alone(cold)]),
        }
        waits = in_turns(cases, turns)
        waits |= in_turns({"first, as the plain model": requests(plain, found, visits, embedded, returning=False)}, 1)
        print(json.dumps({"precision": precisions_for(model.manifest, CPU)[0], "threads": threads}))
        for name, some in waits.items():
            report(name, some, statistics.median(waits["peer: the layers alone"]))
        context = visits.requests[0][1]
        print(json.dumps({"ms_by_click_rows": {n: with_click_rows(cached, embedded, context, n) for n in CLICK_ROWS}}))


if __name__ == "__main__":
    main()

"""Small, awkward timelines for the model's tests: shared instants, drawn-out requests and late clicks."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import torch

from longhist.model.inputs.history import EVENT_SCHEMA, Timelines, from_micros
from longhist.model.manifest import Manifest, Size, Variant
from longhist.model.network import Model
from longhist.model.training.census import count_population
from longhist.model.training.checkpoint import Checkpoint
from longhist.model.training.loop import Training

SURFACES = {"feed": "ads", "shop": "ads", "query": "organic"}
SECOND, HOUR, DAY = 10**6, 3600 * 10**6, 86_400 * 10**6
START = 1_700_000_000 * SECOND
TOY = {"input_width": 16, "width": 32, "heads": 2, "offline_layers": 2, "runtime_layers": 2, "tower_width": 8}
READ_OUT = {"state_width": 8, "interests": 2, "factors": 4, "counter_cells": 16}
TABLES = {"id_rows": 256, "feature_rows": 64, "word_rows": 256}


def manifest_of(variant=None, text_width=0, **size):
    return Manifest(
        surfaces=SURFACES,
        target_surface="feed",
        lag=timedelta(days=2),
        size=Size(**TOY | READ_OUT | TABLES | size),
        variant=variant or Variant(),
        text_width=text_width,
    )


def random_model(manifest, seed=0):
    torch.manual_seed(seed)
    model = Model(manifest).requires_grad_(False)
    model.population = count_population([made_up_timelines(99, [8] * 8)], manifest)
    for encoder in filter(None, (model.offline, model.runtime)):
        if encoder.interests:
            encoder.interests.values.normal_(std=0.1)
    return model


def trained_on(timelines, manifest, recipe, folder, device="cpu", **more):
    return Training(
        manifest=manifest,
        recipe=recipe,
        corpus=lambda _: [timelines],
        tokens=int(timelines.tokens(manifest.surfaces).sum()),
        population=count_population([timelines], manifest),
        device=torch.device(device),
        checkpoint=Checkpoint(folder / "checkpoint", seconds_apart=3600),
        **more,
    ).run()


def made_up_rows(seed, lengths):
    """Each user likes a third of the items, and mostly clicks on those."""
    random, rows = np.random.default_rng(seed), []
    for user, length in enumerate(lengths):
        time, request, taste = START, 0, random.integers(3)
        for number in range(length):
            time += int(random.choice([0, SECOND, 60 * SECOND, 5 * HOUR, DAY], p=[0.3, 0.3, 0.2, 0.15, 0.05]))
            request += random.random() < 0.6
            surface, item = random.choice(list(SURFACES), p=[0.6, 0.1, 0.3]), random.integers(30)
            clicked = surface != "query" and random.random() < (0.8 if item % 3 == taste else 0.15)
            delay = int(random.choice([0, SECOND, 90 * SECOND, 3 * DAY], p=[0.6, 0.15, 0.15, 0.1]))
            rows.append(
                {
                    "user": f"puid:{user}",
                    "timestamp": from_micros(time),
                    "surface": str(surface),
                    "event_id": str(number),
                    "request_id": f"r{request - (random.random() < 0.1)}" if random.random() < 0.8 else None,
                    "query": f"wanted {random.integers(5)}",
                    "page": f"page{random.integers(3)}",
                    "item_id": f"item{item}",
                    "text": f"kind{item % 3} thing{item}",
                    "position": int(random.integers(1, 4)),
                    "item_features": [f"brand={item % 5}"],
                    "clicked_at": from_micros(time + delay) if clicked else None,
                }
            )
    return rows


def timelines_of(rows):
    return Timelines.from_events(pa.Table.from_pylist(rows, EVENT_SCHEMA))


def made_up_timelines(seed, lengths):
    return timelines_of(made_up_rows(seed, lengths))


def outputs_of(runner, timelines, views):
    """The encoder's output for each view that has tokens, in the order of the views."""
    served, passes = zip(*runner.batches(timelines, views), strict=True)
    return torch.cat([each.outputs_VO for each in passes])[np.argsort(np.concatenate(served))]

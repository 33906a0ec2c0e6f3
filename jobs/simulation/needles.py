"""A log whose clicks follow from three events, buried under hundreds of later ones that say nothing.

Each user looks at items of all topics alike. Early on they also buy three items of one topic, and on the last day
they click that topic's ads six times as often as the others. Only a long and selective memory can predict that.
"""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from longhist.model.inputs.history import HOUR, TIME, to_micros

SURFACES = {"feed": "ads", "view": "organic", "purchase": "organic"}
TOPICS, ITEMS_PER_TOPIC, PURCHASES, ADS = 8, 50, 3, 24
CLICK_RATES = np.array([0.1, 0.6])
"""On other topics, and on the user's own."""
START, DAY = to_micros(datetime(2025, 1, 1, tzinfo=UTC)), 24 * HOUR


def needles(folder: str | Path, *, users: int = 1500, seed: int = 0) -> Path:
    """Write the log and a config that reads it. Returns the config."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    parquet.write_table(log(users, seed), folder / "log.parquet")
    surfaces = "".join(f'{name} = "{kind}"\n' for name, kind in SURFACES.items())
    config = folder / "longhist.toml"
    config.write_text(f'[surfaces]\n{surfaces}\n[sources.log]\npath = "log.parquet"\n\n[model]\nsize = "small"\n')
    return config


def log(users: int, seed: int, views: int = 400) -> pa.Table:
    rng = np.random.default_rng(seed)
    surface = np.repeat(["purchase", "view", "feed"], [PURCHASES, views, ADS])
    own_topic, topic = rng.integers(TOPICS, size=(users, 1)), rng.integers(TOPICS, size=(users, len(surface)))
    topic = np.where(surface == "purchase", own_topic, topic)
    item = topic * ITEMS_PER_TOPIC + rng.integers(ITEMS_PER_TOPIC, size=topic.shape)
    days = rng.random(topic.shape) * np.where(surface == "purchase", 100, 250)
    days = np.where(surface == "feed", rng.uniform(260, 300, (users, 1)), days)  # one page of ads
    clicked = rng.random(topic.shape) < CLICK_RATES[(topic == own_topic).astype(int)]
    return pa.table(
        {
            "puid": np.repeat(np.arange(users), len(surface)).astype(str),
            "timestamp": pa.array(START + (days * DAY).astype(np.int64).ravel(), TIME),
            "surface": np.tile(surface, users),
            "event_id": np.tile(np.arange(len(surface)), users).astype(str),
            "item_id": item.ravel().astype(str),
            "text": [f"topic{number // ITEMS_PER_TOPIC} item{number}" for number in item.ravel()],
            "clicked": pa.array(clicked.ravel(), mask=np.tile(surface != "feed", users)),
        }
    )


def best_lift() -> float:
    """Of knowing each user's topic, over a constant: log loss saved, as a percentage of clicks."""
    shares = np.array([TOPICS - 1, 1]) / TOPICS
    rates = np.r_[shares @ CLICK_RATES, CLICK_RATES]
    constant, *informed = -rates * np.log(rates) - (1 - rates) * np.log1p(-rates)
    return float(100 * (constant - shares @ informed) / rates[0])

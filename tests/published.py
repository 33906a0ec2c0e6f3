"""Made-up users and vectors for the feature store's tests."""

import time
from datetime import timedelta

import numpy as np

from longhist.featurestore import Served, StoreWriter, digest

DAY = 86_400_000_000
WIDTH = 8
TERMS = Served(timedelta(days=2), WIDTH)
CUTOFF = time.time_ns() // 1000 - 3 * DAY
USERS = [f"puid:{number}" for number in range(600)]


def vector_of(user, width=WIDTH):
    return np.resize(np.frombuffer(digest(user), np.int8), width).astype(np.float32)


def columns(**changes):
    return {"cutoff": CUTOFF, "timelines_version": 1, "last_event_at": CUTOFF - DAY, "fingerprint": 7} | changes


def write(out, users=USERS, *, scale=1, width=WIDTH, **changes):
    vectors = np.array([vector_of(user, width) * scale for user in users])
    return out.write(list(map(digest, users)), vectors, **columns(**changes)).tolist()


def publish(writer, users=USERS, version="v1", **options):
    with writer.begin(version) as out:
        write(out, users, **options)
        out.complete()


def serving(url, width=WIDTH, **options):
    """A writer that has announced v1 as live, and published nothing."""
    writer = StoreWriter(url, **{"warehouse": "ours"} | options)
    writer.announce(1, {"v1": Served(TERMS.lag, width)}, "v1")
    return writer


def reads_everyone(store, users=USERS, width=WIDTH):
    return all(
        found is not None and np.array_equal(found.vector, vector_of(user, width))
        for user, found in zip(users, store.get_many(users), strict=True)
    )

"""Item vectors from a truncated SVD of who engaged with what: the cheap alternative to a learned user vector."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import svds

from longhist.model.inputs.history import Ints, Timelines
from longhist.model.manifest import Manifest

RANK = 64


def is_engagement(timelines: Timelines, manifest: Manifest) -> NDArray[np.bool_]:
    """For each event, whether it is a click or an organic event, on an item."""
    return np.asarray(timelines.engagements(manifest.surfaces) & np.asarray(timelines.events["item_id"].is_valid()))


def log_counts(user: Ints, item: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(user), np.float32), (user, item)), shape).log1p()


def item_vectors(counts: sparse.csr_array) -> NDArray[np.float32]:
    """A row for each item. A user's vector is the sum of their items' rows."""
    return np.asarray(svds(counts, min(RANK, min(counts.shape) - 1), random_state=0)[2].T, np.float32)

"""When two vectors count as the same."""

import numpy as np
from numpy.typing import NDArray

MIN_COSINE = 0.999
MIN_STANDARDISED_COSINE = 0.99
FP16_STEP = 2**-10


def cosines(one: NDArray[np.floating], other: NDArray[np.floating]) -> NDArray[np.floating]:
    """Row by row. Two rows of zeros are alike, and a row of zeros is like no other."""
    dots, norms = (one * other).sum(1), np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
    return np.asarray(np.divide(dots, norms, out=(one == other).all(1).astype(dots.dtype), where=norms > 0))


def matches(fast: NDArray[np.floating], plain: NDArray[np.floating]) -> NDArray[np.bool_]:
    """For each user, whether the two vectors are the same.

    A plain cosine sees only the largest channels, and the part that all users share. So the vectors are compared
    again with each channel centred and scaled over the users.
    """
    fast, plain = fast.astype(np.float64), plain.astype(np.float64)
    mean = plain.mean(0)
    # A channel that varies by less than fp16 can hold would otherwise be all rounding.
    scale = np.maximum(plain.std(0), 16 * FP16_STEP * np.abs(mean) + 1e-6)
    fast_z, plain_z = (fast - mean) / scale, (plain - mean) / scale
    # A user at the mean, as a lone one is, has no direction to compare.
    is_near = np.abs(fast_z - plain_z).max(1) <= 0.1
    is_alike = (cosines(fast_z, plain_z) >= MIN_STANDARDISED_COSINE) | is_near
    return np.asarray((cosines(fast, plain) >= MIN_COSINE) & is_alike)


def agrees(fast: NDArray[np.floating], plain: NDArray[np.floating]) -> bool:
    return bool(matches(fast, plain).all())

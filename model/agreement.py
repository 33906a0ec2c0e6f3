"""When two sets of vectors count as the same."""

import numpy as np
from numpy.typing import NDArray

MIN_COSINE = 0.999
MIN_CENTRED_COSINE = 0.99


def cosines(one: NDArray[np.floating], other: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.asarray((one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1))


def agrees(fast: NDArray[np.floating], plain: NDArray[np.floating]) -> bool:
    """Users' vectors share a large common part, so what sets each apart is compared as well."""
    mean = plain.mean(0)
    apart = np.linalg.norm(plain - mean, axis=1) > 1e-3 * np.linalg.norm(mean)  # a lone user is their own mean
    is_centred_close = (cosines(fast[apart] - mean, plain[apart] - mean) >= MIN_CENTRED_COSINE).all()
    return bool((cosines(fast, plain) >= MIN_COSINE).all() and is_centred_close)

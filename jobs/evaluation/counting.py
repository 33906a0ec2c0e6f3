"""Point-in-time counting, for the built-in baseline."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from longhist.model.inputs.history import Ints


class Tally:
    """For (key, cutoff) pairs that are fixed in advance: how many rows have that key and a time before that cutoff.

    Rows are added in any order, and take no memory.
    """

    def __init__(self, keys: Ints, cutoffs: Ints) -> None:
        self._keys, key = np.unique(keys, return_inverse=True)
        self._cutoffs, cutoff = np.unique(cutoffs, return_inverse=True)
        self._stride = len(self._cutoffs) + 1
        self._pairs, self._asked = np.unique(key * self._stride + cutoff, return_inverse=True)
        self._steps = np.zeros(len(self._pairs) + 1, np.int64)

    def add(self, keys: Ints, times: Ints) -> None:
        """A row counts for a run of the sorted pairs: from its key's first later cutoff to its key's last."""
        key = np.searchsorted(self._keys, keys)
        asked = key < np.searchsorted(self._keys, keys, "right")
        key, first_later = key[asked], np.searchsorted(self._cutoffs, times[asked], "right")
        np.add.at(self._steps, np.searchsorted(self._pairs, key * self._stride + first_later), 1)
        np.add.at(self._steps, np.searchsorted(self._pairs, (key + 1) * self._stride), -1)

    def totals(self) -> Ints:
        return np.cumsum(self._steps)[self._asked]


def count_before(keys: Ints, times: Ints, asked_keys: Ints, cutoffs: Ints) -> Ints:
    """For each key asked, how many rows have that key and a time strictly before its cutoff."""
    tally = Tally(asked_keys, cutoffs)
    tally.add(keys, times)
    return tally.totals()


def hashes(text: pa.ChunkedArray) -> Ints:
    """Equal in every chunk of users, unlike dictionary codes."""
    encoded = pc.fill_null(text, "").combine_chunks().dictionary_encode()
    distinct = pd.util.hash_array(encoded.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return np.asarray(distinct.view(np.int64)[np.asarray(encoded.indices)])

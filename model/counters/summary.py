"""The part of a cached vector that follows the offline encoder's output.

factors   the sum of the factors of the items engaged with, over the root of its length
totals    impressions, engagements, click rate and surprise: of the history, and of its newest quarter
slopes    which kinds of item the user clicks more than others do: see `slopes.py`
cells     engagement counts by key: see `table.py`
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from longhist.model.counters import slopes, table, totals
from longhist.model.counters.population import Statistics
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Tokens
from longhist.model.manifest import TOTALS, Size


@dataclass(frozen=True)
class Summary:
    factors: Floats
    totals: Floats
    slopes: Floats
    tables: NDArray[np.float16]


def write(statistics: Statistics, tokens: Tokens, size: Size) -> Floats:
    """For each view of an offline pass."""
    distinct, view = np.unique(tokens.outputs, return_inverse=True)
    windows = replace(tokens, outputs=distinct).windows(size.max_tokens)
    columns: list[NDArray[np.floating]] = [
        shrunk(totals.factor_sums(statistics, tokens, windows.items, windows.start, windows.stop))
    ]
    if size.counter_cells:
        so_far = totals.running(totals.marks(statistics, tokens, windows.items))
        for start in (windows.start, table.newest_quarter(windows)):
            columns.append(totals.scaled(so_far[windows.stop] - so_far[start], statistics))
        columns.append(slopes.fit(statistics, tokens, windows.items, windows.start, windows.stop))
        columns.append(table.write(statistics, tokens, windows, size.counter_cells))
    return np.concatenate(columns, 1, dtype=np.float32)[view]


def parts(written: Floats, size: Size) -> Summary:
    factors, overall, fits, cells = np.split(written, size.factors + np.array([0, TOTALS, size.beside_cells]), 1)
    return Summary(factors, overall, fits, cells.astype(np.float16, order="C"))


def shrunk(sums: totals.Doubles) -> totals.Doubles:
    """A history a hundred times as long gives a vector only ten times as large."""
    return np.asarray(sums / np.sqrt(np.linalg.norm(sums, axis=1, keepdims=True) + 1))

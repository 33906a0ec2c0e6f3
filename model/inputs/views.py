"""How one causal pass over a user serves many cutoffs, and shows none of them its future.

A *view* is a user's history at one cutoff. Views that agree on every click that they have in common share a *segment*:
one run of tokens, of which each view reads a prefix. A view made for a request ends in the request's context token.
Where that is not the segment's next token anyway it is a *probe*: a token that reads the prefix, and that no other
token reads.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.model.inputs.history import HOUR, NEVER, Ints, Timelines
from longhist.model.inputs.tokenizer import spans
from longhist.model.manifest import Manifest

CONTEXT, ORGANIC, UNCLICKED, CLICKED = range(4)
GAP_EDGES = np.r_[1, 1_000_000 * 2 ** np.arange(26)]
"""Microseconds. Gaps go in buckets: none at all, under a second, and then doubling up to a year."""
NO_GAP = len(GAP_EDGES) + 1
GRID = 6 * HOUR
BOT_EVENTS = 2000
"""In a day. Each cutoff in a history that is too long costs a pass of its own, and a bot has millions."""


@dataclass(frozen=True)
class Tokens:
    """Segments end to end, with their probes in between."""

    event: Ints
    role: Ints
    gap: Ints
    position: Ints
    """Never decreases. A probe has that of the token after it."""
    segment_start: Ints
    """The position at which the token's segment starts."""
    shared: NDArray[np.bool_]
    """False for a probe."""
    outputs: Ints
    """For each view, its last token."""


class Views:
    """Histories of `timelines`, which must hold only the model's surfaces, at one cutoff each."""

    def __init__(
        self,
        timelines: Timelines,
        manifest: Manifest,
        owner: Ints,
        cutoff: Ints,
        *,
        request: Ints | None = None,
        floor: Ints | int = 0,
        reach: int | None = None,
        exact: bool = True,
    ) -> None:
        """A view has no event before row `floor`, and ends in the context of row `request`, unless that is -1.

        An encoder that looks back only `reach` tokens is given little more than those. Unless `exact`, a click that
        comes after some cutoff has seen its impression stays hidden from later cutoffs too, which saves a segment.
        """
        self._timelines = timelines
        self._token_start = starts = np.r_[0, np.cumsum(timelines.tokens(manifest.surfaces))]
        stop = _search(timelines.owner, timelines.times, owner, cutoff, "left")
        first = np.maximum(timelines.offsets[owner], np.searchsorted(starts, starts[stop] - manifest.max_tokens))
        start = first = np.maximum(first, floor).clip(max=stop)
        if reach is not None:
            start = np.maximum(first, np.searchsorted(starts, starts[stop] - reach, "right") - 1)
            first = np.where(start > first, timelines.offsets[owner], first)  # out of reach, so it makes no difference

        self.empty = start == stop
        """For each view, whether it has no events."""
        request = np.full(len(owner), -1) if request is None else request
        order = np.lexsort([cutoff, owner])
        self._order = order = order[(~self.empty | (request >= 0))[order]]
        owner, cutoff = owner[order], cutoff[order]
        self._first, self._start, self._stop, self._request = first[order], start[order], stop[order], request[order]
        self._knows_click = _search(owner, cutoff, timelines.owner, timelines.click_times, "right")
        """For each event, the first view whose cutoff is after its click."""
        self._bounds = self._segments(owner, manifest.max_tokens if reach else None, exact)
        opening, closing = self._bounds[:-1], self._bounds[1:] - 1
        self.sizes = starts[self._stop[closing]] - starts[self._start[opening]]
        """Tokens in each segment, with one for each request."""
        self.sizes += np.diff(np.r_[0, np.cumsum(self._request >= 0)][self._bounds])

    @classmethod
    def of_all(cls, timelines: Timelines, manifest: Manifest) -> Self:
        """Each user's whole timeline."""
        return cls(timelines, manifest, np.arange(len(timelines)), np.full(len(timelines), NEVER))

    @classmethod
    def of_vectors(
        cls, timelines: Timelines, manifest: Manifest, rows: Ints, age: timedelta, *, exact: bool = True
    ) -> Self:
        """What the offline encoder had read for the impressions at `rows`, if their vectors were this old.

        Unless `exact`, cutoffs are put back to a grid and clicks that cross it are hidden, so a user is one segment.
        A bot's are always put back.
        """
        owner, cutoff = timelines.owner[rows], timelines.times[rows] - age // timedelta(microseconds=1)
        cutoff = np.minimum(cutoff, request_cutoffs(timelines, manifest, rows)[0])
        if exact:
            day = _search(timelines.owner, timelines.times, owner, np.stack([cutoff - 24 * HOUR, cutoff]), "left")
            return cls(timelines, manifest, owner, cutoff - cutoff % GRID * (day[1] - day[0] > BOT_EVENTS))
        timelines = timelines.unclicked(timelines.click_times // GRID > timelines.times // GRID)
        return cls(timelines, manifest, owner, cutoff - cutoff % GRID)

    @classmethod
    def of_requests(cls, timelines: Timelines, manifest: Manifest, rows: Ints, *, exact: bool = True) -> Self:
        """What the runtime encoder reads for the impressions at `rows`."""
        cutoff, floor = request_cutoffs(timelines, manifest, rows)
        reach = None if manifest.variant.architecture == "ceiling" else manifest.variant.recent_tokens
        owner = timelines.owner[rows]
        return cls(timelines, manifest, owner, cutoff, request=rows, floor=floor, reach=reach, exact=exact)

    def _segments(self, owner: Ints, max_tokens: int | None, exact: bool) -> Ints:
        """The first view of each segment, and then the number of views."""
        first, start, stop = self._first, self._start, self._stop
        begins = np.ones(len(owner) + 1, bool)
        begins[1:-1] = (np.diff(owner) != 0) | (np.diff(first) != 0) | (start[1:] > stop[:-1])
        if max_tokens:
            begins[1:-1] |= np.diff((self._token_start[stop] - self._token_start[first]) // max_tokens) != 0
        if exact:
            event = np.flatnonzero((self._knows_click > 0) & (self._knows_click < len(owner)))
            view = self._knows_click[event]
            begins[view[(event < stop[view - 1]) & (event >= start[view])]] = True
        return np.flatnonzero(begins)

    def tokens(self, begin: int = 0, end: int | None = None) -> tuple[Ints, Tokens]:
        """A range of the segments, and the views that they serve. One with no events and no request is in none."""
        bounds = self._bounds[begin : None if end is None else end + 1]
        starts, times = self._token_start, self._timelines.times
        segment_of_view, view = spans(bounds[:-1], bounds[1:])
        first, start, stop = self._first[bounds[:-1]], self._start[bounds[:-1]], self._stop[bounds[1:] - 1]
        segment, token = spans(starts[start], starts[stop])
        segment_start = np.searchsorted(segment, np.arange(len(start)))

        event = np.searchsorted(starts, token, "right") - 1
        first_to_see = np.maximum(np.searchsorted(self._stop, event, "right"), bounds[segment])
        role = np.where(self._knows_click[event] <= first_to_see, CLICKED, UNCLICKED)
        role = np.where(token > starts[event], role, np.where(starts[event + 1] - token > 1, CONTEXT, ORGANIC))

        request, view_stop = self._request[view], self._stop[view]
        end = (segment_start - starts[start])[segment_of_view] + starts[view_stop]
        probed = (request >= 0) & ((request != view_stop) | (view_stop == stop[segment_of_view]))
        outputs = np.where(probed, np.cumsum(probed) - 1, probed.sum() + end - (request < 0))

        previous = np.r_[view_stop[probed], event] - 1
        segment, event = np.r_[segment_of_view[probed], segment], np.r_[request[probed], event]
        role, position = np.r_[np.full(probed.sum(), CONTEXT), role], np.r_[end[probed], np.arange(len(token))]
        gap = np.searchsorted(GAP_EDGES, times[event] - times[previous], "right")
        gap[previous < first[segment]] = NO_GAP
        order = np.argsort(position, kind="stable")
        return self._order[view], Tokens(
            event=event[order],
            role=role[order],
            gap=gap[order],
            position=position[order],
            segment_start=segment_start[segment[order]],
            shared=order >= probed.sum(),
            outputs=np.argsort(order)[outputs],
        )


def request_cutoffs(timelines: Timelines, manifest: Manifest, rows: Ints) -> tuple[Ints, Ints]:
    """For each impression, when its request began, and the oldest row that the ranker's buffer then holds.

    Logs may stamp a request's impressions one by one. The ranker scored them all before it had a label for any.
    """
    times, owner = timelines.times, timelines.owner
    instant = _search(owner, times, owner[rows], times[rows], "left")
    floor = np.maximum(instant - manifest.max_recent_events, timelines.offsets[owner[rows]])
    ids = timelines.events["request_id"].combine_chunks()
    named = np.asarray(pc.fill_null(pc.not_equal(ids, ""), False)) & (timelines.tokens(manifest.surfaces) > 1)
    request = np.where(named, np.asarray(pc.fill_null(ids.dictionary_encode().indices, 0)), len(ids))
    by_request = np.argsort(request, kind="stable")
    opening = by_request[_search(request[by_request], by_request, request[rows], floor, "left")]
    return times[np.where(named[rows], opening, rows)], floor


def pack(sizes: Ints, budget: int) -> list[int]:
    """Where to cut a row of things so that each part fits the budget, or is a single thing."""
    ends, cuts = np.cumsum(sizes), [0]
    while (cut := cuts[-1]) < len(sizes):
        cuts.append(max(cut + 1, int(np.searchsorted(ends, ends[cut] - sizes[cut] + budget, "right"))))
    return cuts


def _search(group: Ints, value: Ints, asked_group: Ints, asked_value: Ints, side: str) -> Ints:
    """`searchsorted` for pairs that are sorted by group and then by value."""
    scale, span = np.sort(value), np.int64(len(value) + 1)
    asked = np.searchsorted(scale, asked_value, "left" if side == "left" else "right")
    return np.searchsorted(group * span + np.searchsorted(scale, value), asked_group * span + asked)

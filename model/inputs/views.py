"""How one causal pass over a user serves many cutoffs, and shows none of them its future.

A *view* is a user's history at one cutoff. Views that agree on every click that they have in common share a *segment*:
one run of tokens, of which each view reads a prefix. A view made for a request ends in the request's context token.
Where that is not the segment's next token anyway it is a *probe*: a token that reads the prefix, and that no other
token reads.

For example, a user searched (q), and was then shown ads A and B in one request. Each ad is a context token (a, b) and
a banner token (A, B). The views for the two impressions both have the cutoff at which the request began:

    token      q   a*  b*          * a probe
    position   0   1   1
    outputs        ^   ^

So b reads q and itself, and never A, whose token holds a label of the same request. If a later impression C is asked
for too, the segment runs on through the request, and a serves as it is:

    token      q   b*  a   A   b   B   c*
    position   0   1   1   2   3   4   5
    outputs        ^   ^               ^
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.model.inputs.history import HOUR, NEVER, Ints, Timelines
from longhist.model.inputs.ragged import offsets_of, spans
from longhist.model.manifest import Manifest

CONTEXT, ORGANIC, UNCLICKED, CLICKED = range(4)
GAP_EDGES = np.r_[1, 1_000_000 * 2 ** np.arange(26)]
"""Microseconds. Gaps go in buckets: none at all, under a second, and then doubling up to a year."""
NO_GAP = len(GAP_EDGES) + 1
GRID = 6 * HOUR
BOT_EVENTS = 2000
"""In a day. Each cutoff in a history that is too long costs a pass of its own, and a bot has millions."""

Side = Literal["left", "right"]
OPPOSITE: dict[Side, Side] = {"left": "right", "right": "left"}


@dataclass(frozen=True)
class Windows:
    """The tokens that hold an item, and for each view the range of those that it sees."""

    items: Ints
    start: Ints
    stop: Ints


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

    def windows(self, reach: int) -> Windows:
        items, last = np.flatnonzero(self.role != CONTEXT), self.outputs
        oldest = np.maximum(self.segment_start[last], self.position[last] - reach)
        return Windows(items, self.position[items].searchsorted(oldest), items.searchsorted(last, "right"))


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
    ) -> None:
        """A view has no event before row `floor`, and ends in the context of row `request`, unless that is -1.

        An encoder that looks back only `reach` tokens is given little more than those.
        """
        self._timelines = timelines
        self._token_start = starts = offsets_of(timelines.tokens(manifest.surfaces))
        stop = _search(timelines.owner, timelines.times, owner, cutoff, "left")
        first = np.maximum(timelines.offsets[owner], starts.searchsorted(starts[stop] - manifest.max_tokens))
        start = first = np.minimum(np.maximum(first, floor), stop)
        if reach is not None:
            start = np.maximum(first, starts.searchsorted(starts[stop] - reach, "right") - 1)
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
        self._bounds = self._segments(owner, manifest.max_tokens if reach else None)
        opening, closing = self._bounds[:-1], self._bounds[1:] - 1
        self.sizes = starts[self._stop[closing]] - starts[self._start[opening]]
        """Tokens in each segment, with one for each request."""
        requests_before = offsets_of(self._request >= 0)
        self.sizes += requests_before[closing + 1] - requests_before[opening]

    @classmethod
    def of_all(cls, timelines: Timelines, manifest: Manifest) -> Self:
        """Each user's whole timeline."""
        return cls(timelines, manifest, np.arange(len(timelines)), np.full(len(timelines), NEVER))

    @classmethod
    def of_vectors(cls, timelines: Timelines, manifest: Manifest, rows: Ints, age: timedelta) -> Self:
        """What the offline encoder had read for the impressions at `rows`, if their vectors were this old.

        A bot's cutoffs are put back to a grid.
        """
        owner, cutoff = timelines.owner[rows], _latest_cutoffs(timelines, manifest, rows, age)
        day = _search(timelines.owner, timelines.times, owner, np.stack([cutoff - 24 * HOUR, cutoff]), "left")
        return cls(timelines, manifest, owner, cutoff - cutoff % GRID * (day[1] - day[0] > BOT_EVENTS))

    @classmethod
    def of_refreshes(cls, timelines: Timelines, manifest: Manifest, rows: Ints, period: Ints, phase: Ints) -> Self:
        """The same, if each user's vector is refreshed once in their `period`, at their `phase` of it.

        A click that comes a refresh later than its impression is hidden, so that a user is one segment.
        """

        def last_refresh(times: Ints, owner: Ints) -> Ints:
            return times - (times - phase[owner]) % period[owner]

        is_late = last_refresh(timelines.click_times, timelines.owner) > timelines.times
        owner, cutoff = timelines.owner[rows], _latest_cutoffs(timelines, manifest, rows, manifest.lag)
        return cls(timelines.unclicked(is_late), manifest, owner, last_refresh(cutoff, owner))

    @classmethod
    def of_requests(cls, timelines: Timelines, manifest: Manifest, rows: Ints) -> Self:
        """What the runtime encoder reads for the impressions at `rows`."""
        cutoff, floor = request_cutoffs(timelines, manifest, rows)
        reach = None if manifest.variant.architecture == "ceiling" else manifest.variant.recent_tokens
        return cls(timelines, manifest, timelines.owner[rows], cutoff, request=rows, floor=floor, reach=reach)

    def _segments(self, owner: Ints, max_tokens: int | None) -> Ints:
        """The first view of each segment, and then the number of views."""
        first, start, stop = self._first, self._start, self._stop
        begins = np.ones(len(owner) + 1, bool)
        begins[1:-1] = (owner[1:] != owner[:-1]) | (first[1:] != first[:-1]) | (start[1:] > stop[:-1])
        if max_tokens:
            piece = (self._token_start[stop] - self._token_start[first]) // max_tokens
            begins[1:-1] |= piece[1:] != piece[:-1]
        # A view that learns of a click on an impression that the view before it saw unclicked needs other tokens.
        event = np.flatnonzero((self._knows_click > 0) & (self._knows_click < len(owner)))
        view = self._knows_click[event]
        begins[view[(event < stop[view - 1]) & (event >= start[view])]] = True
        return np.flatnonzero(begins)

    def tokens(self, begin: int = 0, end: int | None = None) -> tuple[Ints, Tokens]:
        """A range of the segments, and the views that they serve. One with no events and no request is in none."""
        bounds = self._bounds[begin : None if end is None else end + 1]
        token_start, times = self._token_start, self._timelines.times
        segment_of_view, view = spans(bounds[:-1], bounds[1:])

        # 1. The shared tokens: each segment runs from its first view's start to its last view's stop.
        first, start, stop = self._first[bounds[:-1]], self._start[bounds[:-1]], self._stop[bounds[1:] - 1]
        event_segment, events = spans(start, stop)
        sizes = token_start[events + 1] - token_start[events]
        segment, event = event_segment.repeat(sizes), events.repeat(sizes)
        segment_start = offsets_of(token_start[stop] - token_start[start])[:-1]
        role = self._roles(events, sizes, first_view=bounds[event_segment])

        # 2. Where each view ends. A request needs a probe unless its context is the shared token at that place.
        request, view_stop = self._request[view], self._stop[view]
        view_end = (segment_start - token_start[start])[segment_of_view] + token_start[view_stop]
        is_probed = (request >= 0) & ((request != view_stop) | (view_stop == stop[segment_of_view]))
        probes = np.count_nonzero(is_probed)

        # 3. The probes, and then the shared tokens, in one list. A view with no request ends a token earlier.
        outputs = np.where(is_probed, is_probed.cumsum() - 1, probes + view_end - (request < 0))
        position = np.concatenate([view_end[is_probed], np.arange(len(event))])
        previous_event = np.concatenate([view_stop[is_probed], event]) - 1
        segment = np.concatenate([segment_of_view[is_probed], segment])
        event, role = np.concatenate([request[is_probed], event]), np.concatenate([np.full(probes, CONTEXT), role])
        gap = GAP_EDGES.searchsorted(times[event] - times[previous_event], "right")
        gap[previous_event < first[segment]] = NO_GAP

        # 4. Each probe moves to just before the shared token whose position it has.
        order, place = position.argsort(kind="stable"), np.empty_like(position)
        place[order] = np.arange(len(order))
        return self._order[view], Tokens(
            event=event[order],
            role=role[order],
            gap=gap[order],
            position=position[order],
            segment_start=segment_start[segment[order]],
            shared=order >= probes,
            outputs=place[outputs],
        )

    def _roles(self, events: Ints, sizes: Ints, first_view: Ints) -> Ints:
        """Of the events' tokens. A banner shows as clicked if the first view of its segment to include it knows so."""
        first_to_see = np.maximum(self._stop.searchsorted(events, "right"), first_view)
        action = np.where(self._knows_click[events] <= first_to_see, CLICKED, UNCLICKED)
        roles = np.where(sizes > 1, action, ORGANIC).repeat(sizes)
        roles[(sizes.cumsum() - sizes)[sizes > 1]] = CONTEXT
        return roles


def own_events(timelines: Timelines, passes: Sequence[Tokens]) -> tuple[pa.Table, list[Tokens]]:
    """Only the events that some passes read, and the passes with their events numbered among those."""
    events = np.concatenate([tokens.event for tokens in passes])
    first, last = int(events.min()), int(events.max())
    rows, is_read = timelines.events[first : last + 1], np.zeros(last + 1 - first, bool)
    is_read[events - first] = True
    number = offsets_of(is_read)
    renumbered = [replace(tokens, event=number[tokens.event - first]) for tokens in passes]
    return rows if number[-1] == len(rows) else rows.filter(is_read), renumbered


def with_no_click_pending(timelines: Timelines, manifest: Manifest, rows: Ints) -> tuple[Timelines, Ints]:
    """Those of `rows` whose requests began with every earlier click in. They agree, so a user is one segment.

    A click that is over six hours late would cost too many rows, and is hidden in the timelines instead.
    """
    timelines = timelines.unclicked(timelines.click_times - GRID > timelines.times)
    clicked = np.flatnonzero(timelines.click_times != NEVER)
    owner, shown_at, clicked_at = timelines.owner[clicked], timelines.times[clicked], timelines.click_times[clicked]
    asked = timelines.owner[rows], request_cutoffs(timelines, manifest, rows)[0]
    arrived = _search(owner, clicked_at[np.lexsort([clicked_at, owner])], *asked, "left")
    return timelines, rows[_search(owner, shown_at, *asked, "left") == arrived]


def _latest_cutoffs(timelines: Timelines, manifest: Manifest, rows: Ints, age: timedelta) -> Ints:
    aged = timelines.times[rows] - age // timedelta(microseconds=1)
    return np.minimum(aged, request_cutoffs(timelines, manifest, rows)[0])


def request_cutoffs(timelines: Timelines, manifest: Manifest, rows: Ints) -> tuple[Ints, Ints]:
    """For each impression, when its request began, and the oldest row that the ranker's buffer then holds.

    Logs may stamp a request's impressions one by one. The ranker scored them all before it had a label for any.
    """
    times, owner = timelines.times, timelines.owner
    instant = _search(owner, times, owner[rows], times[rows], "left")
    floor = np.maximum(instant - manifest.max_recent_events, timelines.offsets[owner[rows]])
    ids = timelines.events["request_id"].combine_chunks()
    named = (np.asarray(pc.binary_length(ids)) > 0) & (timelines.tokens(manifest.surfaces) > 1)
    request = np.where(named, ids.dictionary_encode(null_encoding="encode").indices.to_numpy(), len(ids))
    by_request = request.argsort(kind="stable")
    opening = by_request[_search(request[by_request], by_request, request[rows], floor, "left")]
    return times[np.where(named[rows], opening, rows)], floor


def pack(sizes: Ints, budget: int) -> list[int]:
    """Where to cut a row of things so that each part fits the budget, or is a single thing."""
    ends, cuts = np.cumsum(sizes), [0]
    while (cut := cuts[-1]) < len(sizes):
        cuts.append(max(cut + 1, int(np.searchsorted(ends, ends[cut] - sizes[cut] + budget, "right"))))
    return cuts


def _search(group: Ints, value: Ints, asked_group: Ints, asked_value: Ints, side: Side) -> Ints:
    """`searchsorted` for pairs that are sorted by group and then by value."""
    # Values are replaced by their ranks among those of the shorter side, which keeps every comparison across.
    is_shorter = len(value) <= asked_value.size
    scale, ranked = np.sort(value if is_shorter else asked_value, None), side if is_shorter else OPPOSITE[side]
    span = np.int64(len(scale) + 1)
    pairs = group * span + scale.searchsorted(value, ranked)
    return pairs.searchsorted(asked_group * span + scale.searchsorted(asked_value, ranked), side)

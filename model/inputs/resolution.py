"""From rows as they were delivered to events: each one's earliest copy, with its earliest click."""

from collections.abc import Collection, Sequence
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.model.inputs.history import (
    EVENT_SCHEMA,
    NEVER,
    Ints,
    Timelines,
    in_order,
    in_runs,
    looked_up,
    micros_of,
    same_as_next,
    with_clicks,
)
from longhist.model.inputs.ragged import spans

RESOLVED_COLUMNS = (*EVENT_SCHEMA.names, "content")
WITHIN = " within "  # no real id starts with a space


def click_within(window: timedelta) -> str:
    """The `impression_id` of a click that names only its item: it is on the latest impression of that in `window`."""
    return f"{WITHIN}{window // timedelta(microseconds=1)}"


def resolve(copies: pa.Table, ads_surfaces: Collection[str], columns: Sequence[str] = RESOLVED_COLUMNS) -> Timelines:
    """Timelines from rows as logs delivered them, in any order and with any repeats.

    Beside the event columns, a row has a `key` that its user's copies of one event share, a hash of its `content`,
    and an `impression_id` if it is a click that was logged apart. The timelines have only `columns`.
    """
    is_earliest, clicks = _earliest(copies)
    is_click, on_ads, times = (
        _is_valid(copies["impression_id"]),
        _on_ads(copies, ads_surfaces),
        micros_of(copies["timestamp"]),
    )
    users, order, offsets = in_order(copies, np.flatnonzero(is_earliest & ~is_click))
    click, impression = _link_clicks(copies, order[on_ads[order]], np.flatnonzero(is_earliest & is_click))
    np.minimum.at(clicks, impression, times[click])
    # Clocks disagree, so a click may be stamped before its impression.
    clicks = np.where(on_ads, np.maximum(clicks, times), NEVER)
    events = with_clicks(copies.select(columns), clicks)
    return Timelines(users, events.take(order).combine_chunks(), offsets)


def count_unlinked_clicks(copies: pa.Table, ads_surfaces: Collection[str]) -> int:
    """Clicks that were logged apart, and that `resolve` finds no impression for."""
    is_earliest, is_click = _earliest(copies)[0], _is_valid(copies["impression_id"])
    shown, clicks = is_earliest & ~is_click & _on_ads(copies, ads_surfaces), np.flatnonzero(is_earliest & is_click)
    linked, _ = _link_clicks(copies, np.flatnonzero(shown), clicks)
    return len(clicks) - len(np.unique(linked))


def earliest_copies(copies: pa.Table, within: str | None = None) -> pa.Table:
    """For each user and key (and value of `within`), the earliest copy, with the earliest click on any copy."""
    is_earliest, clicks = _earliest(copies, within)
    return copies if is_earliest.all() else with_clicks(copies, clicks).filter(is_earliest)


def _earliest(copies: pa.Table, within: str | None = None) -> tuple[NDArray[np.bool_], Ints]:
    """Which rows are the earliest copy of their event, and for those the earliest click on any copy."""
    is_earliest, clicks = np.ones(len(copies), bool), micros_of(copies["clicked_at"]).copy()
    keys = copies["key"].to_numpy()
    by_key = keys.argsort()
    rows = by_key[in_runs(same_as_next(keys[by_key]))]
    if len(rows):
        group = np.array([keys[rows], *(_codes(copies[name].take(rows)) for name in ("user", within) if name)])
        order = np.lexsort([copies["content"].to_numpy()[rows], micros_of(copies["timestamp"])[rows], *group])
        rows, starts = rows[order], np.flatnonzero(np.append(True, ~same_as_next(group[:, order]).all(axis=0)))
        is_earliest[rows], is_earliest[rows[starts]] = False, True
        clicks[rows[starts]] = np.minimum.reduceat(clicks[rows], starts)
    return is_earliest, clicks


def _link_clicks(copies: pa.Table, shown: Ints, clicks: Ints) -> Ints:
    """Two rows of indices: of a click, and of the event that it is on. A click that names a surface stays on it."""
    pairs = [np.empty((2, 0), np.int64)]
    if len(shown) and len(clicks):
        by_item = np.asarray(pc.starts_with(copies["impression_id"].take(clicks), WITHIN))
        if not by_item.all():
            pairs.append(_named_impressions(copies, shown, clicks[~by_item]))
        has_surface = _is_valid(copies["surface"])[clicks]
        for some, same in ((has_surface, ["user", "surface"]), (~has_surface, ["user"])):
            if len(unnamed := clicks[some & by_item]):
                pairs.append(_latest_impressions(copies, shown, unnamed, [*same, "item_id"]))
    return np.concatenate(pairs, axis=1)


def _named_impressions(copies: pa.Table, shown: Ints, clicks: Ints) -> Ints:
    """For each click, those of `shown` that are its user's and have the id that it names."""
    named = copies["impression_id"].take(clicks)
    ids = pc.index_in(copies["event_id"], named).to_numpy()[shown]  # NaN where no click names it
    shown, ids = shown[ids >= 0], ids[ids >= 0].astype(np.int64)
    rows = np.concatenate([shown, clicks])
    user, surface = (_codes(copies[name].take(rows)) for name in ("user", "surface"))
    groups = np.concatenate([ids, pc.index_in(named, named).to_numpy()]) * len(rows) + user
    by_group = groups[: len(shown)].argsort()
    shown_groups, click_groups = groups[by_group], groups[len(shown) :]
    click, place = spans(shown_groups.searchsorted(click_groups), shown_groups.searchsorted(click_groups, "right"))
    click, impression = len(shown) + click, by_group[place]
    linked = (surface[click] == surface[impression]) | ~_is_valid(copies["surface"])[rows[click]]
    return np.array([rows[click[linked]], rows[impression[linked]]])


def _latest_impressions(copies: pa.Table, shown: Ints, clicks: Ints, same: list[str]) -> Ints:
    """For each click, the last of `shown` that has the `same` values and is no later, if that is within its window."""
    shown = shown[np.asarray(pc.is_in(copies["item_id"], copies["item_id"].take(clicks)))[shown]]
    rows = np.concatenate([shown, clicks])
    groups, times = np.array([_codes(copies[name].take(rows)) for name in same]), micros_of(copies["timestamp"])[rows]
    order = np.lexsort([times, *groups])  # it is stable, so at one instant impressions keep their order, then clicks
    is_click = order >= len(shown)
    last_shown = np.maximum.accumulate(np.where(is_click, -1, np.arange(len(order))))
    follows = is_click & (last_shown >= 0)
    click, impression = order[follows], order[last_shown[follows]]
    windows = np.asarray(pc.utf8_slice_codeunits(copies["impression_id"].take(clicks), len(WITHIN)).cast(pa.int64()))
    in_time = times[click] - times[impression] <= windows[click - len(shown)]
    linked = in_time & (groups[:, click] == groups[:, impression]).all(axis=0)
    return np.array([rows[click[linked]], rows[impression[linked]]])


def _on_ads(events: pa.Table, ads_surfaces: Collection[str]) -> NDArray[np.bool_]:
    return looked_up(events["surface"], dict.fromkeys(ads_surfaces, 1)) > 0


def _is_valid(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    return np.asarray(column.is_valid().to_numpy())


def _codes(column: pa.ChunkedArray) -> Ints:
    """A number for each distinct value, null included."""
    integers = (
        column if pa.types.is_integer(column.type) else column.combine_chunks().dictionary_encode("encode").indices
    )
    return np.asarray(integers, np.int64)

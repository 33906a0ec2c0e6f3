"""Which events and columns go in a user's seed, and which of their live events it replaces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.featurestore import digest
from longhist.featurestore.events import Event
from longhist.featurestore.seeding import USERS_PER_TRIP
from longhist.jobs.config import Config
from longhist.jobs.warehouse import Warehouse
from longhist.model.inputs.history import EVENT_SCHEMA, TIME, Timelines, to_micros
from longhist.model.inputs.requests import read_column
from longhist.model.manifest import Manifest

if TYPE_CHECKING:
    from longhist.model.inference.catalog import Catalog

Columns = dict[str, list[Any]]


@dataclass(frozen=True)
class Needs:
    """What the served model versions, and the config, ask of a seed."""

    events: int
    lag: timedelta
    active_within: timedelta | None
    embedding_readers: list[tuple[str, int | None]]
    """The versions that read text embeddings, each with the checksum of its exported catalog."""
    catalogs: list["Catalog"] = field(repr=False)

    @staticmethod
    def of(config: Config, warehouse: Warehouse, manifests: Sequence[Manifest]) -> "Needs":
        readers, catalogs = [], []
        for manifest in (manifest for manifest in manifests if manifest.text_width):
            from longhist.model.inference.catalog import CATALOG_FILE, Catalog  # it imports torch

            is_exported = warehouse.exports.has(version := manifest.model_version)
            exported = warehouse.exports.manifest(version) if is_exported else manifest
            readers.append((version, exported.checksums.get(CATALOG_FILE)))
            catalogs.append(Catalog.read(warehouse.exports.folder(version), exported) if is_exported else Catalog())
        events, lag = max(m.max_recent_events for m in manifests), max(m.lag for m in manifests)
        return Needs(events, lag, config.redis.active_within, readers, catalogs)


def newest_events(timelines: Timelines, needs: Needs) -> Iterator[dict[bytes, Columns]]:
    """Users' digests and newest events, a round trip's worth at a time."""
    ends = timelines.offsets[1:][timelines.owner]
    kept = ends - np.arange(len(ends)) <= needs.events
    if needs.active_within is not None:
        kept &= timelines.times[ends - 1] >= to_micros(datetime.now(UTC) - needs.lag - needs.active_within)
    timelines = timelines.keep(kept)
    events = timelines.events.select(EVENT_SCHEMA.names).drop_columns("user")
    events = _with_embeddings(events, np.any([_lacks(catalog, events) for catalog in needs.catalogs], axis=0))
    for first in range(0, len(timelines), USERS_PER_TRIP):
        offsets = timelines.offsets[first : first + USERS_PER_TRIP + 1]
        some = events[offsets[0] : offsets[-1]]
        columns = {name: _plain(some[name].combine_chunks()) for name in some.column_names}
        users = timelines.users[first : first + USERS_PER_TRIP].to_pylist()
        yield {
            digest(user): {name: values[start:stop] for name, values in columns.items()}
            for user, (start, stop) in zip(users, pairwise((offsets - offsets[0]).tolist()), strict=True)
            if start < stop
        }


def _lacks(catalog: "Catalog", events: pa.Table) -> NDArray[np.bool_]:
    """Which events have an embedding that a scorer would not get from this catalog. An embedding outweighs the rest."""
    own, filled = events["text_embedding"], catalog.fill(_with_embeddings(events, False))["text_embedding"]
    lengths = pc.list_value_length(own)
    lacking = ~np.asarray(pc.fill_null(pc.equal(lengths, pc.list_value_length(filled)), False))
    rows = np.flatnonzero(~lacking)
    differs = np.asarray(pc.list_flatten(own.take(rows))) != np.asarray(pc.list_flatten(filled.take(rows)))
    lacking[np.repeat(rows, np.asarray(lengths.take(rows), np.int64))[differs]] = True
    return lacking


def _with_embeddings(events: pa.Table, kept: NDArray[np.bool_] | np.bool_ | bool) -> pa.Table:
    embeddings = events["text_embedding"].take(pa.array(np.arange(len(events)), mask=~np.resize(kept, len(events))))
    return events.set_column(events.column_names.index("text_embedding"), "text_embedding", embeddings)


def _plain(column: pa.Array) -> list[Any]:
    """As `to_pylist`, with times as microseconds. Equal texts share one object, which is several times faster."""
    if column.null_count == len(column):
        return [None] * len(column)
    if column.type == pa.string():
        return list(column.to_numpy(zero_copy_only=False))
    if column.type == pa.list_(pa.string()):
        items, ends = _plain(column.flatten()), np.cumsum(pc.fill_null(column.value_lengths(), 0)).tolist()
        spans = zip(pairwise([0, *ends]), np.asarray(column.is_valid()).tolist(), strict=True)
        return [items[start:end] if is_valid else None for (start, end), is_valid in spans]
    return list((column.cast(pa.int64()) if column.type == TIME else column).to_pylist())


def superseded_by(live: Mapping[bytes, Event], seed: Columns, lag: timedelta) -> list[bytes]:
    """The live events that the logs have delivered, with their clicks, or have passed by more than the lag.

    From here on the logs speak for them, which is what lets a backfill correct or withdraw one.
    """
    clicked: dict[tuple[object, ...], bool] = {}
    for time, surface, event_id, item, click in zip(
        *(seed[name] for name in ("timestamp", "surface", "event_id", "item_id", "clicked_at")), strict=True
    ):
        clicked |= dict.fromkeys([(surface, event_id), (None, event_id), (time, surface, item)], click is not None)

    names = ("timestamp", "surface", "event_id", "impression_id", "item_id", "clicked", "clicked_at")
    columns = [read_column(list(live.values()), name) for name in names]
    superseded, overdue = [], seed["timestamp"][-1] - lag // timedelta(microseconds=1)
    for member, time, surface, event_id, impression_id, item, *click in zip(live, *columns, strict=True):
        logged = clicked.get((surface, named) if (named := impression_id or event_id) else (time, surface, item))
        if time < overdue or logged or (logged is not None and not impression_id and not any(click)):
            superseded.append(member)
    return superseded

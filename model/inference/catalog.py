"""Item columns that `ingest` joined to the logs, and that the ranker therefore need not know."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from longhist.model import weights
from longhist.model.inputs.history import EVENT_SCHEMA
from longhist.model.manifest import Manifest

CATALOG_FILE = "catalog.arrow"
CATALOG_COLUMNS = ("text", "item_features", "text_embedding")
CATALOG_SCHEMA = pa.schema(map(EVENT_SCHEMA.field, ("surface", "item_id", *CATALOG_COLUMNS)))


class Catalog:
    def __init__(self, items: pa.Table | None = None) -> None:
        self._items = CATALOG_SCHEMA.empty_table() if items is None else items
        self._rows = {key: row for row, key in enumerate(_keys(self._items))}
        self._columns = [name for name in CATALOG_COLUMNS if self._items[name].null_count < len(self._items)]

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> "Catalog":
        """The manifest lists the file, so that a copy that lost it fails rather than scores without it."""
        if CATALOG_FILE not in manifest.checksums:
            return cls()
        weights.verify(folder / CATALOG_FILE, manifest)
        return cls(pa.ipc.open_file(pa.memory_map(str(folder / CATALOG_FILE))).read_all())

    def fill(self, events: pa.Table) -> pa.Table:
        """What an event itself says of its item comes first."""
        if not self._columns:
            return events
        items = self._items.select(self._columns).take(pa.array(list(map(self._rows.get, _keys(events))), pa.int64()))
        for name in self._columns:
            events = events.set_column(events.column_names.index(name), name, pc.coalesce(events[name], items[name]))
        return events


def _keys(rows: pa.Table) -> "zip[tuple[str, str]]":
    return zip(rows["surface"].to_pylist(), rows["item_id"].to_pylist(), strict=True)

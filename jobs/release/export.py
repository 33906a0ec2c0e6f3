"""`export`: all that the ranker needs of a model version, in a folder of its own."""

import shutil
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.events import copy_columns
from longhist.jobs.warehouse.parquet import read_each
from longhist.model import weights
from longhist.model.inference.catalog import CATALOG_FILE, CATALOG_SCHEMA
from longhist.model.manifest import MANIFEST_FILE

SAMPLED_ROWS = 20_000_000
SCORING_FILES = set(map(weights.file_name, weights.FOR_SCORING))


@dataclass(frozen=True)
class ExportReport:
    model_version: str
    folder: str
    catalog_items: int


def export_to_warehouse(config: Config, warehouse: Warehouse, version: str) -> ExportReport:
    with tempfile.TemporaryDirectory() as scratch:
        items = _write(config, warehouse, version, Path(scratch))
        warehouse.exports.add(Path(scratch))
    return ExportReport(version, warehouse.exports.uri(version), items)


def export(config: Config, warehouse: Warehouse, version: str, folder: Path) -> ExportReport:
    """The folder appears whole or not at all, so a ranker may watch for it."""
    if folder.parts and folder.parts[0].endswith(":"):
        raise UsageError("FOLDER must be on this machine. Without it, the export goes to the warehouse.")
    warehouse.models.manifest(version)
    folder = folder.resolve()
    held = {file.name for file in folder.glob("*")}
    if held and not (MANIFEST_FILE in held and held <= {MANIFEST_FILE, CATALOG_FILE, *SCORING_FILES}):
        raise UsageError(f"{folder} holds files that are not an export. Name a new folder, or an empty one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as scratch:
        fresh = Path(scratch, "new")
        fresh.mkdir()
        items = _write(config, warehouse, version, fresh)
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        fresh.replace(folder)
    return ExportReport(version, str(folder), items)


def _write(config: Config, warehouse: Warehouse, version: str, folder: Path) -> int:
    """Fill an empty folder, and return the number of items in its catalog."""
    source, manifest = warehouse.models.folder(version), warehouse.models.manifest(version)
    checksums = {name: manifest.checksums[name] for name in sorted(manifest.checksums.keys() & SCORING_FILES)}
    for name in checksums:
        weights.verify(source / name, manifest)
        shutil.copyfile(source / name, folder / name)
    catalog = _catalog(config, warehouse)
    with pa.ipc.new_file(folder / CATALOG_FILE, catalog.schema) as file:
        file.write(catalog.combine_chunks())
    replace(manifest, checksums=checksums | {CATALOG_FILE: weights.checksum(folder / CATALOG_FILE)}).write(folder)
    return int(pc.count_distinct(catalog["item_id"]).as_py())


def _catalog(config: Config, warehouse: Warehouse) -> pa.Table:
    """The catalogs as they are now, each for the surfaces that its source delivers. It holds nothing from any log."""
    tables = [CATALOG_SCHEMA.empty_table()]
    if not any(source.catalog for source in config.sources.values()):
        return tables[0]
    # Spark SQL maps a catalog's columns. Without one, an export needs neither Spark nor Java.
    from longhist.jobs.ingest.deliveries import examine_catalog
    from longhist.jobs.ingest.mapping.items import items_table
    from longhist.jobs.ingest.spark import Spark

    surfaces = _surfaces(warehouse)
    with Spark(config) as spark:
        for name, source in config.sources.items():
            if source.catalog is None:
                continue
            files, cause = examine_catalog(spark, config, source.catalog)
            if cause:
                raise JobError(f"sources.{name}: {cause}")
            items = items_table(spark.session, f"sources.{name}", files)
            for surface in sorted(surfaces.get(name) or config.ads_surfaces):
                tables.append(items.append_column("surface", pa.repeat(surface, len(items))))
    return pa.concat_tables(tables, promote_options="permissive").cast(CATALOG_SCHEMA)


def _surfaces(warehouse: Warehouse) -> dict[str, set[str]]:
    pinned, found = warehouse.timelines.pin(), defaultdict(set)
    sample = slots.split(1 + pinned.rows // SAMPLED_ROWS)[0]
    pairs = {
        (pair["delivery"], pair["surface"])
        for rows in read_each(pinned.files, copy_columns("delivery", "surface"), sample)
        for pair in rows.drop_null().group_by(["delivery", "surface"]).aggregate([]).to_pylist()
    }
    deliveries = pinned.ledger.where("delivery", {delivery for delivery, _ in pairs}).deliveries
    for delivery, surface in pairs:
        found[deliveries[delivery].source].add(surface)
    return found

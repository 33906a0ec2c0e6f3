"""`vectors`: a model version's current vectors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.jobs.datasets.files import write_parquet
from longhist.jobs.errors import JobError
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.parquet import scan
from longhist.jobs.warehouse.vectors import VECTOR_CHUNK_ROWS, VECTOR_SCHEMA, current, halves_of
from longhist.model.inputs.history import TIME

SCHEMA = pa.schema({"user": pa.string(), "cutoff": TIME, "vector": pa.list_(pa.float32())})


@dataclass(frozen=True)
class VectorsReport:
    model_version: str
    rows: int
    without_vector: int  # rows of --at whose user had no history by then
    out: str


def current_vectors(warehouse: Warehouse, version: str, out: str) -> VectorsReport:
    """Those that `publish` has committed, which is what Redis is given."""
    warehouse.models.manifest(version)
    files, erasures = warehouse.vectors.table.snapshot().of(version), warehouse.erasures.load()
    if not files:
        raise JobError(f"{version} has no stored vectors. Promote it, or give --at to encode some.")

    def chunks() -> Iterator[pa.Table]:
        for (rows,) in scan((files, VECTOR_SCHEMA), chunk_rows=VECTOR_CHUNK_ROWS):
            if len(rows := current(rows, erasures).filter(pc.field("state") != "empty")):
                yield rows.select(["user", "cutoff"]).append_column("vector", as_lists(halves_of(rows["vector"])))

    return VectorsReport(version, write_parquet(out, SCHEMA, chunks()), 0, out)


def as_lists(vectors: NDArray[np.float16], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    valid = np.ones(len(vectors), bool) if valid is None else valid
    offsets = pa.array(np.r_[0, np.cumsum(valid)] * vectors.shape[1], pa.int32())
    return pa.ListArray.from_arrays(offsets, np.asarray(vectors[valid], np.float32).ravel(), mask=pa.array(~valid))

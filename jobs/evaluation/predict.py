"""`predict`: point-in-time predictions for logged impressions, for the ranker's own training set."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tqdm import tqdm

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.prediction import Predictor
from longhist.model.inputs.history import EVENT_SCHEMA, NEVER, to_micros

SCHEMA = pa.schema([*EVENT_SCHEMA, ("puid", pa.string()), ("uniq_id", pa.string()), ("clicked", pa.bool_())])


@dataclass(frozen=True)
class PredictReport:
    model_version: str
    impressions: int
    out: str


def predict(
    config: Config,
    warehouse: Warehouse,
    version: str,
    start: datetime,
    end: datetime | None,
    out: str,
    *,
    vector_age: timedelta | None = None,
    device: str | None = None,
) -> PredictReport:
    manifest = warehouse.models.manifest(version)
    if manifest.trained_until and start < manifest.trained_until:
        raise UsageError(
            f"{version} was trained on impressions up to {manifest.trained_until.isoformat()}, where its predictions "
            "would look better than they are. Start --from there, or train a version with an earlier --until."
        )
    if end and end <= start:
        raise UsageError("--to must be later than --from.")
    if vector_age is not None and vector_age < manifest.lag:
        raise UsageError(f"A vector is never younger than the lag ({manifest.lag}), so --vector-age cannot be either.")
    predictor = Predictor.load(warehouse.models.folder(version), device=device or config.encode.device)
    pinned, schema, count = warehouse.timelines.pin(), SCHEMA.append(pa.field("prediction", pa.float32())), 0
    with (
        storage.replacing(out) as stream,
        pq.ParquetWriter(stream, schema, compression="zstd") as writer,
        tqdm(total=pinned.rows, unit=" events", unit_scale=True, disable=None) as bar,
    ):
        for chunk in pinned.scan():
            wanted = (chunk.times >= to_micros(start)) & (chunk.times < (to_micros(end) if end else NEVER))
            rows = np.flatnonzero(wanted & np.asarray(pc.equal(chunk.events["surface"], manifest.target_surface or "")))
            events = chunk.events.select(EVENT_SCHEMA.names).take(rows)
            ids, has_account = (
                pc.utf8_slice_codeunits(events["user"], len("puid:")),
                pc.starts_with(events["user"], "puid:"),
            )
            more = [
                pc.if_else(has_account, ids, None),
                pc.if_else(has_account, None, ids),
                pc.is_valid(events["clicked_at"]),
            ]
            writer.write(pa.table([*events.columns, *more, predictor.predict(chunk, rows, vector_age)], schema=schema))
            count += len(rows)
            bar.update(len(chunk.events))
    return PredictReport(version, count, out)

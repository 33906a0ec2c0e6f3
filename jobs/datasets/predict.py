"""`predict`: point-in-time predictions for logged impressions, for the ranker's own training set."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs.config import Config
from longhist.jobs.datasets import histories
from longhist.jobs.datasets.files import write_parquet
from longhist.jobs.errors import UsageError
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.prediction import Predictor
from longhist.model.inputs.history import NEVER, Timelines, to_micros

SCHEMA = histories.SCHEMA.append(pa.field("prediction", pa.float32()))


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
    shard: tuple[int, int] = (0, 1),
    device: str | None = None,
) -> PredictReport:
    manifest = warehouse.models.manifest(version)
    if not manifest.predicts_clicks:
        raise UsageError(f"{version} was trained by retrieval alone, so it predicts no clicks. See `longhist vectors`.")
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

    def predictions(chunk: Timelines) -> pa.Table:
        wanted = (chunk.times >= to_micros(start)) & (chunk.times < (to_micros(end) if end else NEVER))
        rows = np.flatnonzero(wanted & np.asarray(pc.equal(chunk.events["surface"], manifest.target_surface or "")))
        chances = pa.array(predictor.predict(chunk, rows, vector_age))
        return histories.with_log_columns(chunk.events.take(rows)).append_column("prediction", chances)

    chunks = map(predictions, histories.scan_with_progress(warehouse, shard))
    return PredictReport(version, write_parquet(out, SCHEMA, chunks), out)

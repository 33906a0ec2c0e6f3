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
from longhist.model.inference.prediction import Impressions, Predictor
from longhist.model.inputs.history import NEVER, Timelines, to_micros
from longhist.model.transfer import Download
from longhist.model.workers import in_parallel, one_ahead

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

    def impressions(chunk: Timelines) -> Impressions:
        wanted = (chunk.times >= to_micros(start)) & (chunk.times < (to_micros(end) if end else NEVER))
        on_target = np.asarray(pc.equal(chunk.events["surface"], manifest.target_surface or ""))
        return Impressions(chunk, np.flatnonzero(wanted & on_target))

    def with_predictions(part: tuple[Impressions, Download]) -> pa.Table:
        asked, chances = part
        rows = histories.with_log_columns(asked.timelines.events.take(asked.rows))
        return rows.append_column("prediction", pa.array(chances.result()))

    chunks = one_ahead(map(impressions, histories.scan_with_progress(warehouse, shard)))
    tables = in_parallel(with_predictions, predictor.predict_each(chunks, vector_age), min(predictor.workers, 1))
    return PredictReport(version, write_parquet(out, SCHEMA, tables), out)

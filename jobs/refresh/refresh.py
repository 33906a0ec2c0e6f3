"""`refresh`: what the daily and weekly DAGs do up to publishing, in one process."""

from dataclasses import asdict, dataclass, field, replace
from datetime import datetime

from longhist.jobs.config import Config
from longhist.jobs.errors import JobError
from longhist.jobs.ingest.ingest import ingest
from longhist.jobs.ingest.merge import merge
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.ingest.staging import IngestReport
from longhist.jobs.refresh.cutoffs import check_cutoff, start_run
from longhist.jobs.refresh.encode import EncodeReport, encode
from longhist.jobs.refresh.publish import PublishReport, publish
from longhist.jobs.warehouse import Warehouse


@dataclass(frozen=True)
class RefreshReport:
    encoded: int
    unchanged: int
    waiting: int
    tokens: int
    written: int
    stale: int
    refused: int
    failures: list[str] = field(default_factory=list)
    ingested: IngestReport | None = None

    @staticmethod
    def of(encoded: EncodeReport, published: PublishReport) -> "RefreshReport":
        return RefreshReport(**asdict(encoded), **asdict(published))


def refresh(
    config: Config, warehouse: Warehouse, *, full: bool, cutoff: datetime | None = None, device: str | None = None
) -> RefreshReport:
    """A refused file fails the run only at its end: the other files' users get their vectors first."""
    check_cutoff(config, warehouse, cutoff, warehouse.rollout.state().served)
    with Spark(config) as spark:
        ingested = ingest(spark, config, warehouse)
        merge(spark, config, warehouse)
    try:
        report = refresh_vectors(config, warehouse, full=full, cutoff=cutoff, device=device)
    except JobError as error:
        raise type(error)("\n".join([*ingested.failures, str(error)])) from None
    return replace(report, ingested=replace(ingested, failures=[]), failures=ingested.failures + report.failures)


def refresh_vectors(
    config: Config, warehouse: Warehouse, *, full: bool, cutoff: datetime | None = None, device: str | None = None
) -> RefreshReport:
    run = start_run(config, warehouse, full=full, cutoff=cutoff)
    return RefreshReport.of(encode(config, warehouse, run, device=device), publish(config, warehouse))

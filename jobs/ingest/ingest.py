"""`ingest`: new or changed log files to `events`."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.deliveries import identify
from longhist.jobs.ingest.logs.log_file import LogFile
from longhist.jobs.ingest.sources import GONE, Sources, is_as_read, list_sources, mapping_of
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.ingest.staging import IngestReport, Staged, stage
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.ledger import Delivery, Ledger

log = logging.getLogger(__name__)


def ingest(spark: Spark, config: Config, warehouse: Warehouse) -> IngestReport:
    sources = require_files(config, list_sources(spark, config, warehouse.events.ledger()))
    ledger, new, touched = sources.ledger, [], []
    compacted = [file for file in sources.files if file.format == GONE and file.supersedes]
    unread = [
        file for file in sources.files if not ((file.format == GONE and file.supersedes) or is_as_read(ledger, file))
    ]
    for file in identify(spark, config, ledger, unread):
        if twin := _same_content(ledger, file):
            # Its new time spares the next run from hashing it. The later entry stands.
            touched.append(replace(twin, modified_at=file.modified_at, read_at=twin.read_at + 1))
        else:
            new.append(file)
    with warehouse.pins.hold("ingest"):  # only now, so that a wrong config leaves no warehouse behind
        staged = stage(spark, config, warehouse, ledger, new)
        staged.commit(warehouse, ledger, [*sources.renamed, *touched, *_superseded(ledger, new, compacted, staged)])
    return staged.report()


def require_files(config: Config, sources: Sources) -> Sources:
    filled = {file.source for file in sources.files}
    for name, source in ((name, source) for name, source in config.sources.items() if name not in filled):
        if not filled and not sources.ledger.deliveries:
            empty = f"table: {source.table} has no rows" if source.table else f"path: no file matches {source.path}"
            raise UsageError(f"sources.{name}.{empty}.")
        log.warning("Source %s has nothing at %s", name, source.table or source.path)
    return sources


def _same_content(ledger: Ledger, file: LogFile) -> Delivery | None:
    earlier = reversed(ledger.of_file(file.source, file.name))
    return next((old for old in earlier if old.content == file.content and old.state in ("landed", "retracted")), None)


def _superseded(ledger: Ledger, new: Sequence[LogFile], compacted: Sequence[LogFile], staged: Staged) -> list[Delivery]:
    """Deliveries all of whose rows have now landed again: their file has grown, or their table has compacted it."""
    landed = {delivery.id for delivery in staged.deliveries if delivery.state == "landed"}
    grown = [
        old
        for file in new
        for old in ledger.of_file(file.source, file.name)
        if file.format != GONE and file.delivery in landed
        if old.content == GONE or (old.content in file.supersedes and old.mapping == mapping_of(file.settings))
    ]
    whole = {source for source in {file.source for file in compacted} if not staged.has_refusal(source)}
    rewritten = [
        old
        for file in compacted
        for old in ledger.of_file(file.source, file.name)
        if file.source in whole and old.content in file.supersedes
    ]
    return [replace(old, state="replaced") for old in grown + rewritten if old.state == "landed"]

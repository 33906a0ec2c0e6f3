"""Users' vectors in Redis: `VectorStore` for the ranker, and `StoreWriter` for the jobs. See docs/redis.md."""

from longhist.featurestore.clicks import Backlog, ClickQueue, ClickWatch
from longhist.featurestore.errors import (
    DamagedRecordError,
    ForeignKeysError,
    IncompletePublicationError,
    NewerFormatError,
    RecentEventsUnavailableError,
    RedisUnavailableError,
    StoreError,
    VersionUnavailableError,
)
from longhist.featurestore.keys import digest
from longhist.featurestore.lookup import UserVector
from longhist.featurestore.origin import Commit, Erasure, Origin
from longhist.featurestore.publication import Outcome, Publication, VersionWriter
from longhist.featurestore.reader import AsyncVectorStore, VectorStore
from longhist.featurestore.record import Kind, Record
from longhist.featurestore.server import Incident
from longhist.featurestore.state import Served, State
from longhist.featurestore.users import canonical_user
from longhist.featurestore.writer import Memory, StoreWriter, bytes_per_record

__all__ = [
    "AsyncVectorStore",
    "Backlog",
    "ClickQueue",
    "ClickWatch",
    "Commit",
    "DamagedRecordError",
    "Erasure",
    "ForeignKeysError",
    "Incident",
    "IncompletePublicationError",
    "Kind",
    "Memory",
    "NewerFormatError",
    "Origin",
    "Outcome",
    "Publication",
    "RecentEventsUnavailableError",
    "Record",
    "RedisUnavailableError",
    "Served",
    "State",
    "StoreError",
    "StoreWriter",
    "UserVector",
    "VectorStore",
    "VersionUnavailableError",
    "VersionWriter",
    "bytes_per_record",
    "canonical_user",
    "digest",
]

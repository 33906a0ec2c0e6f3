"""Writing one model version's records: some users at a time, or everyone, which makes the version readable."""

import secrets
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhist.featurestore.claim import AGAIN, Claim
from longhist.featurestore.connection import Command
from longhist.featurestore.errors import IncompletePublicationError
from longhist.featurestore.keys import DIGEST_BYTES, PARTITIONS, Digests, digest_rows
from longhist.featurestore.record import HALF, Kind, fields_of, pack

USERS_PER_SCRIPT = 64  # readers wait while a script runs
USERS_PER_CHECK = 1 << 16
LAST_TIMELINES_VERSION = 2**53  # Lua's numbers are exact up to here


class Outcome(IntEnum):
    """What became of one user's record. Those from `INSIDE_LAG` on are refusals."""

    WRITTEN = 0
    STALE = 1
    NEEDS_VECTOR = 2
    INSIDE_LAG = 3
    EVENT_AFTER_CUTOFF = 4
    NOT_FINITE = 5
    WRONG_WIDTH = 6
    NEWER_FORMAT = 7

    @property
    def refused(self) -> bool:
        return self >= Outcome.INSIDE_LAG

    @property
    def reason(self) -> str:
        return (
            "it was written",
            "Redis holds a newer record",
            "Redis does not hold the vector with this fingerprint",
            "the cutoff is later than now minus the lag, by Redis's clock",
            "the last event is at or after the cutoff",
            "the vector is not finite in fp16",
            "the vector's width is not the model version's",
            "Redis holds a record in a newer format",
        )[self]


Outcomes = NDArray[np.uint8]


class VersionWriter:
    """Each method takes one integer or an array for each column, times in microseconds, and gives each user's Outcome.

    Records are ordered by cutoff, then timelines version. An older one is stale; an equal one is written again.
    """

    def __init__(self, claim: Claim, version: str, width: int) -> None:
        self._claim, self._version, self._width = claim, version, width
        self._id = secrets.token_hex(8)

    def write(
        self,
        digests: Digests,
        vectors: NDArray[np.floating],
        *,
        cutoff: ArrayLike,
        timelines_version: ArrayLike,
        last_event_at: ArrayLike,
        fingerprint: ArrayLike,
    ) -> Outcomes:
        if vectors.ndim != 2 or len(vectors) != len(digests):
            raise ValueError(f"Expected a vector for each of {len(digests)} users, not an array of {vectors.shape}.")
        with np.errstate(over="ignore"):
            halves = np.ascontiguousarray(vectors, HALF)
        order = {"cutoff": cutoff, "timelines_version": timelines_version, "last_event_at": last_event_at}
        fields = fields_of(len(digests), Kind.VECTOR, width=halves.shape[1], fingerprint=fingerprint, **order)
        return self._send(digest_rows(digests), fields, halves)

    def renew(
        self,
        digests: Digests,
        *,
        cutoff: ArrayLike,
        timelines_version: ArrayLike,
        last_event_at: ArrayLike,
        fingerprint: ArrayLike,
    ) -> Outcomes:
        """Move the cutoff and the expiry of vectors that have not changed. Follow `NEEDS_VECTOR` with `write`."""
        order = {"cutoff": cutoff, "timelines_version": timelines_version, "last_event_at": last_event_at}
        fields = fields_of(len(digests), Kind.VECTOR, width=self._width, fingerprint=fingerprint, **order)
        return self._send(digest_rows(digests), fields, None)

    def clear(self, digests: Digests, *, cutoff: ArrayLike, timelines_version: ArrayLike) -> Outcomes:
        """Record that these users have no history at the cutoff."""
        fields = fields_of(len(digests), Kind.EMPTY, cutoff=cutoff, timelines_version=timelines_version)
        return self._send(digest_rows(digests), fields, np.empty((len(digests), 0), HALF))

    def erase(self, digests: Digests, erased_at: ArrayLike) -> Outcomes:
        """Write tombstones whose cutoff is the erasure's time, so that a publish under way cannot replace them."""
        fields = fields_of(len(digests), Kind.ERASED, cutoff=erased_at, timelines_version=LAST_TIMELINES_VERSION)
        return self._send(digest_rows(digests), fields, np.empty((len(digests), 0), HALF), even_when_full=True)

    def _send(
        self,
        users: NDArray[np.uint8],
        fields: NDArray[np.void],
        halves: NDArray[np.float16] | None,
        even_when_full: bool = False,
    ) -> Outcomes:
        claim, keys, version = self._claim, self._claim.keys, self._version
        outcomes = np.full(len(users), Outcome.NOT_FINITE, np.uint8)

        def send(share: NDArray[np.intp]) -> None:
            for rows, spans in _round_trips(users, share, USERS_PER_SCRIPT):
                names = keys.records(version, users[rows])
                records = pack(fields, halves, rows)
                scripts = []
                for partition, span in spans:
                    touched = [
                        keys.covered(version, partition),
                        keys.progress(version, partition, self._id),
                    ]
                    touched += names[span]
                    arguments: Command = (version, claim.expiry_ms, self._next_step(partition), *records[span])
                    scripts.append(claim.script("write", partition, touched, *arguments, even_when_full=even_when_full))
                outcomes[rows] = np.frombuffer(b"".join(claim.run(scripts, version)), np.uint8)

        finite_rows = np.arange(len(users)) if halves is None else np.flatnonzero(_finite(halves))
        shares = min(8, len(finite_rows) // 1000 + 1)
        # One thread packs while Redis works for the other. A partition is in one share, so its steps stay in order.
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(send, [finite_rows[users[finite_rows, 0] % shares == share] for share in range(shares)]))
        self._record_sent(users, outcomes)
        return outcomes

    def _next_step(self, partition: int) -> int:
        """A publication numbers its scripts in each partition, so that Redis can tell if it has lost one."""
        return 0

    def _record_sent(self, users: NDArray[np.uint8], outcomes: Outcomes) -> None:
        pass


class Publication(VersionWriter):
    """A writer that is given everyone, or everyone in one shard. Use it in a `with` block that ends in `complete`."""

    def __init__(self, claim: Claim, version: str, width: int, shard: tuple[int, int]) -> None:
        super().__init__(claim, version, width)
        self._shard, self._shards = shard
        if not 0 <= self._shard < self._shards:
            raise ValueError(f"There is no shard {self._shard} of {self._shards}: they count from 0.")
        self._progress = [claim.keys.progress(version, partition, self._id) for partition in PARTITIONS]
        self._steps = [0] * len(PARTITIONS)
        self._refused = 0
        self._stamps = [str(server.stamp) for server in claim.connection.servers(self._progress)]
        claim.run(
            [claim.script("begin", p, [self._progress[p]], version, claim.expiry_ms) for p in PARTITIONS], version
        )
        self._sent_digests = tempfile.TemporaryFile()  # noqa: SIM115

    def complete(self) -> None:
        """Make the version readable, once its other shards are too. Raises if Redis lacks any of the users given."""
        claim, keys, version = self._claim, self._claim.keys, self._version
        claim.connection.close()  # a primary that Sentinel has replaced goes on answering for some seconds
        marks = [[keys.covered(version, p), keys.shards(version, p, self._shards)] for p in PARTITIONS]
        if missing := self._count_missing():
            if missing > self._refused:
                claim.connection.run([("UNLINK", key) for pair in marks for key in pair])
            lost = "it was emptied, or evicted them; check its maxmemory and maxmemory-policy"
            raise IncompletePublicationError(
                f"Redis has no record for {missing:,} of the users published for model version {version}: "
                f"{lost if missing > self._refused else 'their records were refused'}. {AGAIN}"
            )
        steps = claim.connection.fetch(self._progress)
        if steps != [b"%d" % step for step in self._steps]:
            raise claim.error_for(b"lost")
        scripts = []
        for partition, stamp in enumerate(self._stamps):
            touched = [self._progress[partition], *marks[partition]]
            arguments = (version, self._steps[partition], stamp, self._shard, self._shards, claim.expiry_ms)
            scripts.append(claim.script("complete", partition, touched, *arguments, even_when_full=True))
        claim.run(scripts, version)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sent_digests.close()

    def _next_step(self, partition: int) -> int:
        self._steps[partition] += 1
        return self._steps[partition]

    def _record_sent(self, users: NDArray[np.uint8], outcomes: Outcomes) -> None:
        self._sent_digests.write(users.tobytes())
        self._refused += int((outcomes >= Outcome.INSIDE_LAG).sum())

    def _count_missing(self) -> int:
        missing = 0
        self._sent_digests.seek(0)
        while chunk := self._sent_digests.read(USERS_PER_CHECK * DIGEST_BYTES):
            users = np.frombuffer(chunk, np.uint8).reshape(-1, DIGEST_BYTES)
            for rows, spans in _round_trips(users, np.arange(len(users)), 1000):
                names = self._claim.keys.records(self._version, users[rows])
                checks: list[Command] = [("EXISTS", *names[span]) for _, span in spans]
                missing += len(rows) - sum(self._claim.connection.run(checks))
        return missing


def _finite(halves: NDArray[np.float16]) -> NDArray[np.bool_]:
    """By the exponent's bits: numpy's own test is several times slower on fp16."""
    finite: NDArray[np.bool_] = (halves.view("<u2") & 0x7FFF).max(axis=1, initial=0) < 0x7C00
    return finite


def _round_trips(
    users: NDArray[np.uint8], rows: NDArray[np.intp], limit: int
) -> Iterator[tuple[NDArray[np.intp], list[tuple[int, slice]]]]:
    """Split rows into round trips with at most `limit` for each partition.

    Each trip is its rows, sorted by partition, and each partition with its slice of those rows.
    """
    rows = rows[np.argsort(users[rows, 0], kind="stable")]
    partitions = users[rows, 0]
    trip = (np.arange(len(rows)) - np.searchsorted(partitions, partitions)) // limit
    for number in range(trip.max(initial=-1) + 1):
        taken = trip == number
        present, starts, counts = np.unique(partitions[taken], return_index=True, return_counts=True)
        yield rows[taken], list(zip(present.tolist(), map(slice, starts, starts + counts), strict=True))

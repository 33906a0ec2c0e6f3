"""What Redis remembers of its warehouse: where it is, each table's last commit, and every erasure.

A backup or a copy of a warehouse has the same id as the original, so the id alone cannot tell them apart.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from longhist.featurestore.connection import Command, Connection
from longhist.featurestore.keys import DIGEST_BYTES, Keys
from longhist.featurestore.scripts import script

ERASURES_PER_COMMAND = 1000


class Commit(NamedTuple):
    version: int
    checksum: str


class Erasure(NamedTuple):
    digest: bytes
    slot: int
    erased_at: int  # microseconds


@dataclass(frozen=True)
class Origin:
    location: Sequence[str]  # names of one place, such as a folder's path and its inode
    commits: Mapping[str, Commit]  # by table


class OriginLog:
    def __init__(self, connection: Connection, keys: Keys) -> None:
        self._connection = connection
        self._origin, self._erasures = keys.warehouse("origin"), keys.warehouse("erasures")

    def read(self) -> Origin | None:
        """A damaged origin counts as none, and the next `advance` replaces it."""
        (text,) = self._connection.fetch([self._origin])
        try:
            fields = json.loads(text or "")
            return Origin(fields["location"], {table: Commit(*commit) for table, commit in fields["commits"].items()})
        except (ValueError, LookupError, TypeError, AttributeError):
            return None

    def advance(self, origin: Origin) -> None:
        """Each table keeps the later of its two commits, so jobs may call this in any order."""
        self._connection.run([script("origin", [self._origin], json.dumps(asdict(origin)), even_when_full=True)])

    def clear(self) -> None:
        """Forget the location and the commits. The erasures stay."""
        self._connection.run([("UNLINK", self._origin)])

    def add_erasures(self, erasures: Sequence[Erasure]) -> None:
        scripts: list[Command] = []
        for start in range(0, len(erasures), ERASURES_PER_COMMAND):
            batch = erasures[start : start + ERASURES_PER_COMMAND]
            pairs = [part for user, slot, time in batch for part in (time, user + slot.to_bytes(4, "little"))]
            scripts.append(script("erasures", [self._erasures], *pairs, even_when_full=True))
        self._connection.run(scripts)

    def erasures(self) -> Iterator[Erasure]:
        """Each user's latest, the oldest first."""
        start = 0
        while page := self._erasures_from(start):
            for member, time in zip(page[::2], page[1::2], strict=True):
                yield Erasure(member[:DIGEST_BYTES], int.from_bytes(member[DIGEST_BYTES:], "little"), int(float(time)))
            start += ERASURES_PER_COMMAND

    def _erasures_from(self, start: int) -> list[bytes]:
        last = start + ERASURES_PER_COMMAND - 1
        return list(self._connection.run([("ZRANGE", self._erasures, start, last, "WITHSCORES")])[0])

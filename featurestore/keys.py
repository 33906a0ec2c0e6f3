"""Where things are in Redis. docs/redis.md is the specification.

Users fall into 256 partitions. A partition's keys share a hash tag, and so a cluster slot, with a copy of the state:
one script can check the state and write many records, and a node that loses its records loses its state too.
"""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

DIGEST_BYTES = 16
PARTITIONS = range(256)

Digests = Sequence[bytes] | NDArray[np.generic]
"""Users' digests: `bytes` objects, or an array with 16 bytes for each."""


def digest(user: str) -> bytes:
    """The hash that stands for a user such as `puid:42` in Redis's keys and in the erasures table."""
    return hashlib.sha256(str.encode(user)).digest()[:DIGEST_BYTES]


def digest_rows(digests: Digests) -> NDArray[np.uint8]:
    """One row of 16 bytes for each user."""
    packed = digests.tobytes() if isinstance(digests, np.ndarray) and digests.dtype != object else b"".join(digests)
    if len(packed) != DIGEST_BYTES * len(digests):
        raise ValueError(f"Users are named by digests of {DIGEST_BYTES} bytes. Make them with `digest`.")
    return np.frombuffer(packed, np.uint8).reshape(-1, DIGEST_BYTES)


def checked_name(name: str) -> str:
    """A store's name or a model version: it must hold no hash tag and no glob character."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]*", name):
        raise ValueError(f"{name!r} cannot be part of a Redis key. Use letters, digits, '.', '_', '+' and '-'.")
    return name


class Keys:
    def __init__(self, name: str) -> None:
        self.name = checked_name(name)
        self._prefixes = [f"{name}:{{{partition:02x}}}:" for partition in PARTITIONS]

    def state(self, partition: int) -> str:
        return f"{self._prefixes[partition]}state"

    def record(self, version: str, user: bytes) -> str:
        return f"{self._prefixes[user[0]]}{version}:{user.hex()}"

    def records(self, version: str, users: NDArray[np.uint8]) -> list[str]:
        packed = users.tobytes()
        return [self.record(version, packed[at : at + DIGEST_BYTES]) for at in range(0, len(packed), DIGEST_BYTES)]

    def covered(self, version: str, partition: int) -> str:
        """The stamp of the last full publication. It expires before any record of that publication can."""
        return f"{self._prefixes[partition]}{version}:covered"

    def progress(self, version: str, partition: int, publication: str) -> str:
        return f"{self._prefixes[partition]}{version}:publication-{publication}"

    def shards(self, version: str, partition: int, count: int) -> str:
        """The stamp of each shard that has finished, where a publication is split into `count` shards."""
        return f"{self._prefixes[partition]}{version}:shards-{count}"

    def pattern(self, version: str | None = None) -> str:
        """Matches the keys of a version, or else all keys of all partitions."""
        return f"{self.name}:{{??}}:*" if version is None else f"{self.name}:{{??}}:{checked_name(version)}:*"

    # Recent events belong to no model version. No version's name starts with an underscore.
    def seed(self, user: bytes) -> str:
        return self.seeding(user[0], user.hex())

    def seeding(self, partition: int, part: str) -> str:
        return f"{self._prefixes[partition]}_seed:{part}"

    def live(self, user: bytes) -> str:
        return f"{self._prefixes[user[0]]}_live:{user.hex()}"

    def live_terms(self, partition: int) -> str:
        return f"{self._prefixes[partition]}_live:terms"

    def recent_pattern(self) -> str:
        return f"{self.name}:{{??}}:_*"

    def partition_of(self, key: bytes) -> int:
        return int(key[len(self.name) + 2 :][:2], 16)

    def clicks(self, part: str) -> str:
        return f"{self.name}:{{clicks}}:{part}"

    def warehouse(self, part: str) -> str:
        return f"{self.name}:{{warehouse}}:{part}"

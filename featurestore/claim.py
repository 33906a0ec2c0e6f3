"""A warehouse's hold on a name in Redis. Every script that changes something checks it first."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from longhist.featurestore.connection import Command, Connection
from longhist.featurestore.errors import (
    ForeignKeysError,
    IncompletePublicationError,
    NewerFormatError,
    StoreError,
    VersionUnavailableError,
)
from longhist.featurestore.keys import Keys
from longhist.featurestore.scripts import script

AGAIN = "Run `longhist publish` again."
OBJECTIONS: dict[bytes, tuple[type[StoreError], str]] = {
    b"foreign": (
        ForeignKeysError,
        'The keys under "{name}" in Redis belong to another warehouse. Give this project another `name` or another '
        "Redis; or, if that warehouse is gone for good, delete the keys that match {name}:*",
    ),
    b"newer": (NewerFormatError, 'The keys under "{name}" in Redis are in a newer format. Upgrade longhist.'),
    b"emptied": (IncompletePublicationError, f'Redis was emptied, or has lost keys under "{{name}}". {AGAIN}'),
    b"lost": (IncompletePublicationError, f"Redis restarted, failed over or evicted keys, and lost writes. {AGAIN}"),
    b"retired": (VersionUnavailableError, "Model version {version} is not served, so it cannot be written."),
    b"served": (StoreError, "Model version {version} is served, so its keys cannot be deleted."),
}


@dataclass(frozen=True)
class Claim:
    connection: Connection
    keys: Keys
    warehouse: str
    expiry: timedelta

    @property
    def expiry_ms(self) -> int:
        return self.expiry // timedelta(milliseconds=1)

    def script(
        self,
        name: str,
        partition: int,
        keys: Sequence[str | bytes],
        *arguments: str | bytes | int,
        even_when_full: bool = False,
    ) -> Command:
        state = self.keys.state(partition)
        return script(name, [state, *keys], self.warehouse, *arguments, even_when_full=even_when_full)

    def run(self, scripts: Sequence[Command], version: str = "") -> list[Any]:
        replies = self.connection.run(scripts)
        for reply in replies:
            if isinstance(reply, list):
                raise self.objection(reply[0], version)
        return replies

    def objection(self, why: bytes, version: str = "") -> StoreError:
        error, message = OBJECTIONS[why]
        return error(message.format(name=self.keys.name, version=version))

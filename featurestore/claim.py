"""Running scripts as one warehouse. Each script first checks that the keys under the name are that warehouse's."""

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
REFUSALS: dict[bytes, tuple[type[StoreError], str]] = {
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
    """The connection, the keys, and the id of the warehouse that claims them."""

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
        """A script that refuses replies with a list, which holds a key of `REFUSALS`."""
        replies = self.connection.run(scripts)
        for reply in replies:
            if isinstance(reply, list):
                raise self.error_for(reply[0], version)
        return replies

    def error_for(self, why: bytes, version: str = "") -> StoreError:
        error, message = REFUSALS[why]
        return error(message.format(name=self.keys.name, version=version))

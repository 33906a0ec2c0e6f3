"""How far upkeep has come with erasures. One run rewrites the files that hold them, and a later one deletes those."""

import json
import uuid
from datetime import UTC, datetime

from longhist.jobs import storage


class Purges:
    """A small file for each upkeep, so that two at once need not agree."""

    def __init__(self, warehouse: str) -> None:
        self._uri = f"{warehouse}/erasures/_purges"

    def bytes_gone_until(self) -> datetime | None:
        """No file holds anything that an erasure up to this time has hidden."""
        deleted = (purge for purge in storage.read_json_files(self._uri).values() if purge["deleted"])
        return max((datetime.fromisoformat(purge["erased_until"]) for purge in deleted), default=None)

    def rewritten(self, erased_until: datetime) -> None:
        """From now on, the tables hold nothing that an erasure up to this time has hidden."""
        purge = {"erased_until": erased_until.isoformat(), "at": datetime.now(UTC).isoformat(), "deleted": False}
        storage.write_bytes(f"{self._uri}/{uuid.uuid4().hex}.json", json.dumps(purge).encode())

    def vacuumed(self, horizon: datetime) -> None:
        """The files that left the tables before `horizon` are deleted."""
        purges = storage.read_json_files(self._uri)
        done = [file for file, purge in purges.items() if datetime.fromisoformat(purge["at"]) <= horizon]
        if done:
            *earlier, latest = sorted(done, key=lambda file: datetime.fromisoformat(purges[file]["erased_until"]))
            storage.write_bytes(latest, json.dumps(purges[latest] | {"deleted": True}).encode())
            for file in earlier:
                storage.delete(file)

    def reset(self) -> None:
        """For when erasures are added with a time in the past."""
        for file in storage.read_json_files(self._uri):
            storage.delete(file)

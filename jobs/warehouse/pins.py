"""`pins`: the jobs that still need files. Upkeep deletes nothing that was in the warehouse after such a job began."""

import contextlib
import json
import logging
import threading
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta

from longhist.jobs import storage

log = logging.getLogger(__name__)

HEARTBEAT = timedelta(seconds=10)
PRESUMED_DEAD_AFTER = timedelta(minutes=2)
RETRIED_WITHIN = timedelta(hours=6)
# File times are compared with a pin's, and object stores round theirs to the second.
CLOCK_MARGIN = timedelta(seconds=2)


@dataclass(frozen=True)
class Pin:
    job: str
    since: datetime
    renewed_at: datetime
    resumable: bool


class Pins:
    """A pin is a small file that its job keeps renewing, so that of a killed job lapses."""

    def __init__(self, warehouse: str, vacuum_after: timedelta) -> None:
        self._uri, self._vacuum_after = f"{warehouse}/pins", vacuum_after
        self.resumable_for = max(vacuum_after, RETRIED_WITHIN)

    @contextlib.contextmanager
    def hold(self, job: str, since: datetime | None = None, *, resumable: bool = False) -> Iterator[None]:
        """Keep every version that the tables have had `since` then, or from now on, until the block ends.

        If a `resumable` job fails or is killed, its pin stays for the retry, which takes it over by the same `since`.
        """
        since, done = since or datetime.now(UTC), threading.Event()
        file = f"{self._uri}/{job}-{since.timestamp() if resumable else uuid.uuid4().hex}.json"

        def renew() -> None:
            pin = Pin(job, since, datetime.now(UTC), resumable)
            try:
                storage.write_bytes(file, json.dumps(asdict(pin), default=datetime.isoformat).encode())
            except OSError as error:  # `predict` may have no right to write
                log.warning("Upkeep will spare this job's files only for vacuum_after, as it has no pin: %s", error)

        def keep_renewing() -> None:
            while not done.wait(HEARTBEAT.total_seconds()):
                renew()

        renew()
        heartbeat, awaits_retry = threading.Thread(target=keep_renewing, daemon=True), resumable
        heartbeat.start()
        try:
            yield
            awaits_retry = False
        finally:
            done.set()
            heartbeat.join()
            if not awaits_retry:
                with contextlib.suppress(OSError):  # then it lapses
                    storage.delete(file)

    def horizon(self) -> datetime:
        """What left the tables before this time is needed by nobody."""
        earliest = datetime.now(UTC) - self._vacuum_after
        return min([earliest, *(pin.since - CLOCK_MARGIN for pin in self.held())])

    def held(self) -> list[Pin]:
        return list(filter(self._holds, self._read().values()))

    def remove_lapsed(self) -> None:
        for file, pin in self._read().items():
            if not self._holds(pin):
                storage.delete(file)

    def _holds(self, pin: Pin) -> bool:
        return datetime.now(UTC) - pin.renewed_at < (self.resumable_for if pin.resumable else PRESUMED_DEAD_AFTER)

    def _read(self) -> dict[str, Pin]:
        return {
            file: Pin(**pin | {time: datetime.fromisoformat(pin[time]) for time in ("since", "renewed_at")})
            for file, pin in storage.read_json_files(self._uri).items()
        }

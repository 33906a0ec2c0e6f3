"""`forget`: hide users everywhere at once. Upkeep removes the bytes. Nothing here prints an id."""

import contextlib
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pyarrow.compute as pc

from longhist.featurestore import RedisUnavailableError, StoreError, canonical_user
from longhist.featurestore.users import split_user
from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import JobError, TransientError, UsageError
from longhist.jobs.ingest.merge import unmerged
from longhist.jobs.redis_connection import announce, connect
from longhist.jobs.redis_origin import DivergedError
from longhist.jobs.warehouse import Warehouse, slots
from longhist.jobs.warehouse.events import copy_columns
from longhist.jobs.warehouse.parquet import read_each

WEEK = timedelta(weeks=1)
BEYOND_REACH = ["the raw logs", "exports and prediction files", "what trained weights have learned", "Redis's backups"]
LOOKS_LIKE_A_LIST = re.compile(r"""[,;|"]|\b(puid|uniq):""")
POSITIONS_NAMED = 10


@dataclass(frozen=True)
class ForgetReport:
    forgotten: int
    had_data: int  # of those, how many have events in the warehouse's files
    erased_at: datetime
    bytes_gone_within_days: int  # with weekly upkeep
    not_erased: list[str]
    warnings: list[str] = field(default_factory=list)


def forget(config: Config, warehouse: Warehouse, requests: Sequence[str]) -> ForgetReport:
    if not (requests := [request for request in requests if request.strip()]):
        raise UsageError("Name the users to forget, or give --from-file.")
    users, with_data = _read_requests(warehouse, requests)
    everyone, now = sorted(set().union(*users)), datetime.now(UTC)
    warehouse.erasures.add(everyone, now)
    try:
        with connect(config, warehouse) as writer:
            announce(writer, warehouse)
            writer.clicks.discard(everyone)
    except DivergedError as error:
        raise DivergedError(f"{error}\nThe warehouse has the erasure, but Redis does not.") from None
    except StoreError as error:
        kind = TransientError if isinstance(error, RedisUnavailableError) else JobError
        raise kind(f"{error}\nThe warehouse has the erasure, but Redis may not. Run this again.") from None
    unknown = [position for position, names in enumerate(users, 1) if not names & with_data]
    had_data = len(with_data.intersection(everyone))
    return ForgetReport(len(everyone), had_data, now, purge_time(config).days, BEYOND_REACH, _warnings(unknown))


def purge_time(config: Config) -> timedelta:
    """How long an erasure's bytes may stay: one weekly upkeep rewrites the files, and a later one deletes the old."""
    return WEEK * (1 + math.ceil(config.storage.vacuum_after / WEEK))


def spellings(text: str) -> list[str]:
    """The user as `ingest` stores them, and then as typed, which is how release 0.1.0 stored `puid:42.0`."""
    found = [":".join(split_user(text))]
    with contextlib.suppress(ValueError):
        found.insert(0, canonical_user(text))
    return list(dict.fromkeys(found))


def users_with_data(warehouse: Warehouse, users: Collection[str]) -> set[str]:
    """Those who have rows on disk, merged or not, and hidden by an earlier erasure or not."""
    events, timelines = warehouse.events.table.snapshot(), warehouse.timelines.pin()
    files = timelines.files + unmerged(events, timelines.ledger)[1]
    pieces = read_each(files, copy_columns("user"), slots.around(users))
    return {user for rows in pieces for user in pc.unique(rows["user"]).to_pylist()}.intersection(users)


def read_users(file: str) -> list[str]:
    try:
        lines = storage.read_bytes(storage.absolute(file)).decode("utf-8-sig").replace("\r", "\n").split("\n")
    except FileNotFoundError:
        raise UsageError(f"{file} does not exist. Nobody was forgotten.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Nobody was forgotten.") from None
    return [line.strip() for line in lines]


def _read_requests(warehouse: Warehouse, requests: Sequence[str]) -> tuple[list[set[str]], set[str]]:
    """The names to erase for each request, and which of all names have data. One bad request refuses them all."""

    def refusal(position: int, why: str) -> UsageError:
        return UsageError(f"User {position} of {len(requests)} {why}. Nobody was forgotten.")

    candidates = []
    for position, request in enumerate(requests, 1):
        try:
            candidates.append(spellings(request))
        except ValueError:
            raise refusal(position, 'is not "puid:<id>" or "uniq:<id>"') from None
    with_data = users_with_data(warehouse, {name for names in candidates for name in names})
    for position, names in enumerate(candidates, 1):
        if with_data.isdisjoint(names) and (doubt := _doubt(names[0])):
            raise refusal(position, f"{doubt}, and nobody in the warehouse has that id")
    return [{first, *with_data.intersection(others)} for first, *others in candidates], with_data


def _doubt(user: str) -> str | None:
    """Why this is more likely a mistake than an id. Any text can be an id, so it counts only for an unknown user."""
    _, identifier = split_user(user)
    if LOOKS_LIKE_A_LIST.search(identifier):
        return "looks like a list, where each user needs an argument or a line of their own"
    if not identifier.isprintable():
        return "holds a tab, a line break or an invisible character"
    try:
        canonical_user(user)
    except ValueError:
        return "is a number that has lost digits"
    return None


def _warnings(unknown: Sequence[int]) -> list[str]:
    if not unknown:
        return []
    positions = ", ".join(map(str, unknown[:POSITIONS_NAMED])) + (", …" if len(unknown) > POSITIONS_NAMED else "")
    return [f"{len(unknown):,} of the users had no events stored (by position: {positions}). Check their ids."]

"""`forget`: hide users everywhere at once. Upkeep removes the bytes. Nothing here prints an id."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from longhist.featurestore import StoreError
from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.redis_connection import connect
from longhist.jobs.warehouse import Warehouse
from longhist.model.inputs.history import to_micros

WEEK = timedelta(weeks=1)
BEYOND_REACH = ["the raw logs", "exports and prediction files", "what trained weights have learned", "Redis's backups"]


@dataclass(frozen=True)
class ForgetReport:
    forgotten: int
    erased_at: datetime
    bytes_gone_within_days: int  # with weekly upkeep
    not_erased: list[str]


def forget(config: Config, warehouse: Warehouse, users: Sequence[str]) -> ForgetReport:
    if not users:
        raise UsageError("Name the users to forget, or give --from-file.")
    for number, user in enumerate(users, 1):
        if not is_user(user):
            raise UsageError(f'User {number} of {len(users)} is not "puid:<id>" or "uniq:<id>". Nobody was forgotten.')
    users, now = sorted(set(users)), datetime.now(UTC)
    erasures = warehouse.erasures.add(users, now)
    try:
        with connect(config, warehouse) as writer:
            writer.erase(erasures.rows["digest"].to_pylist(), to_micros(now))
            writer.clicks.discard(users)
    except StoreError as error:
        raise JobError(f"{error}\nThe warehouse has the erasure, but Redis may not. Run this again.") from None
    # One upkeep rewrites the files, and a later one may vacuum the old ones.
    weeks = 1 + math.ceil(config.storage.vacuum_after / WEEK)
    return ForgetReport(len(users), now, 7 * weeks, BEYOND_REACH)


def is_user(text: str) -> bool:
    return text.startswith(("puid:", "uniq:")) and len(text) > len("puid:")


def read_users(file: str) -> list[str]:
    content = storage.read_bytes(storage.absolute(file))
    try:
        lines = content.decode("utf-8-sig").replace("\r", "\n").split("\n")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Nobody was forgotten.") from None
    return [line.strip() for line in lines if line.strip()]

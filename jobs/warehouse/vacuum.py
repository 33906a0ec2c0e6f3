"""Deleting the files that nobody needs any more.

Delta's own vacuum will not do: it counts in whole hours, forgets after a week when a file was removed, and knows
nothing of staged files.
"""

import json
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from urllib.parse import unquote

from longhist.jobs import storage
from longhist.jobs.warehouse.table import Table

REQUESTS_AT_ONCE = 16


def vacuum(table: Table, horizon: datetime, staged: Collection[str] = ()) -> int:
    """Delete the files from before `horizon` that have not been in the table since. Returns their number."""
    folders = [info.base_name for info in storage.listing(table.uri) if info.base_name.startswith(table.partition_by)]
    old = {
        f"{folder}/{info.base_name}"
        for folder in folders
        for info in storage.listing(f"{table.uri}/{folder}")
        if info.is_file and info.mtime < horizon
    }
    # In this order, a file that is committed or replaced meanwhile is still found in one of the three.
    unused = old - set(staged) - {file.path for file in table.snapshot().files}
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        unused = unused.difference(*threads.map(_removed_by, _commits_since(table, horizon) if unused else []))
        list(threads.map(storage.delete, (f"{table.uri}/{path}" for path in unused)))
    table.trim_log(horizon)
    return len(unused)


def _commits_since(table: Table, horizon: datetime) -> list[str]:
    log = f"{table.uri}/_delta_log"
    recent = (info.base_name for info in storage.listing(log) if info.is_file and info.mtime >= horizon)
    return [f"{log}/{name}" for name in recent if re.fullmatch(r"\d{20}\.json", name)]


def _removed_by(commit: str) -> list[str]:
    actions = map(json.loads, storage.read_bytes(commit).splitlines())
    return [unquote(action["remove"]["path"]) for action in actions if "remove" in action]

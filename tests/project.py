"""A folder with a config and logs, driven as a user would: by commands, and through the ranker's client."""

import csv
import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet as pq
import redis
from click.testing import CliRunner

from longhist.featurestore import VectorStore
from longhist.jobs.cli import main
from longhist.jobs.config import load_config
from longhist.jobs.warehouse import Warehouse
from longhist.jobs.warehouse.events import REJECT_SCHEMA
from longhist.jobs.warehouse.parquet import read_all

COLUMNS = ["timestamp", "puid", "uniq_id", "surface", "event_id", "clicked", "impression_id", "item_id", "text"]
START = datetime(2026, 1, 1, tzinfo=UTC)


def day(days):
    return (START + timedelta(days=days)).isoformat()


def event(user, days, item="x", **more):
    return {"timestamp": day(days), "puid": user, "surface": "feed", "item_id": item} | more


def crowd(users, events_each=5, days=5, seed=0):
    rng = np.random.default_rng(seed)
    return [
        event(f"u{user}", rng.random() * days, f"i{rng.integers(50)}", clicked=int(rng.random() < 0.3))
        for user in range(users)
        for _ in range(events_each(rng) if callable(events_each) else events_each)
    ]


class Project:
    def __init__(self, folder, redis_url):
        self.folder, self.redis_url = folder, redis_url
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self.file = folder / "longhist.toml"
        self.configure()

    def configure(self, sources='[sources.log]\npath = "logs"', *, top="", redis="", model="", more=""):
        self.file.write_text(
            f'{top}\n[redis]\nurl = "{self.redis_url}"\n{redis}\n[surfaces]\nfeed = "ads"\nquery = "organic"\n'
            f'[model]\nsize = "tiny"\n{model}\n{more}\n{sources}\n'
        )

    @property
    def warehouse(self):
        return Warehouse(load_config(self.file))

    @property
    def store(self):
        return VectorStore.from_url(self.redis_url, name=load_config(self.file).name)

    @property
    def redis(self):
        return redis.Redis.from_url(self.redis_url)

    def log(self, name, rows):
        with self.put(name, "").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS)
            writer.writeheader()
            writer.writerows(rows)

    def put(self, name, content):
        file = self.folder / "logs" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def invoke(self, *arguments):
        command, *rest = map(str, arguments)
        return CliRunner().invoke(main, [command, "--config", str(self.file), *rest], catch_exceptions=False)

    def run(self, command, *arguments, exit_code=0):
        result = self.invoke(command, "--json", *arguments)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout)

    def fail(self, *arguments, exit_code=1):
        result = self.invoke(*arguments)
        assert result.exit_code == exit_code, result.output
        return result.stderr

    def spawn(self, *arguments, prefix=(), **environment):
        """In a process of its own, which leads a new process group."""
        return subprocess.Popen(
            [*prefix, sys.executable, "-m", "longhist.jobs.cli", *map(str, arguments)],
            env=os.environ | {"LONGHIST_CONFIG": str(self.file)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def load(self, exit_code=0):
        report = self.run("ingest", exit_code=exit_code)
        assert report["rows"] == sum(report[fate] for fate in ("accepted", "duplicates", "filtered", "rejected"))
        self.run("merge")
        return report

    def new_model(self):
        return self.run("train", "--untrained")["model_version"]

    def serve(self, *arguments):
        version = self.new_model()
        self.run("promote", version, "--force", *arguments)
        return version

    def timelines(self):
        """Every user's events, without the columns that are null."""
        found = {}
        for chunk in self.warehouse.timelines.pin().scan():
            for row in chunk.events.drop_columns("content").to_pylist():
                found.setdefault(row.pop("user"), []).append({k: v for k, v in row.items() if v is not None})
        return found

    def rejects(self):
        return read_all(self.warehouse.events.table.snapshot().of("reject"), REJECT_SCHEMA)

    def items(self, user):
        return [row.get("item_id") for row in self.timelines().get(user, [])]

    def files_holding(self, *texts):
        """The files of the warehouse that hold any of them, compressed or not, and in a table or not."""

        def content(file):
            rows = pq.read_table(file, partitioning=None).to_pylist() if file.suffix == ".parquet" else []
            return file.read_bytes() + repr(rows).encode()

        files = {file: content(file) for file in (self.folder / "warehouse").rglob("*") if file.is_file()}
        return [file for file, held in files.items() if any(text.encode() in held for text in texts)]

    def vectors(self, users, version=None):
        return dict(zip(users, self.store.get_many(list(users), model_version=version), strict=True))


def assert_same_vectors(found, expected):
    assert found.keys() == expected.keys()
    for user, one in found.items():
        other = expected[user]
        assert (one is None) == (other is None), user
        if one is not None:
            assert (one.cutoff, one.last_event_at) == (other.cutoff, other.last_event_at), user
            assert one.vector @ other.vector / np.linalg.norm(one.vector) / np.linalg.norm(other.vector) >= 0.999, user

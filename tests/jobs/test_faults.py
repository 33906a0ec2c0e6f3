"""After each fault, a rerun ends in the state of one clean run."""

import contextlib
import itertools
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from processes import eventually
from project import Project, assert_same_vectors, crowd, day, event
from redis_servers import Server

from longhist.featurestore import StoreError
from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.vectors import VECTOR_SCHEMA
from longhist.model import Scorer
from longhist.model.inputs.history import to_micros

USERS = [f"puid:u{number}" for number in range(200)]
CUTOFF = ["--cutoff", day(9)]


def twin_of(project, folder):
    """The same logs and models, with a warehouse and Redis keys of its own."""
    shutil.copytree(project.folder / "logs", folder / "logs")
    shutil.copytree(project.folder / "warehouse/models", folder / "warehouse/models")
    twin = Project(folder, project.redis_url)
    twin.configure(top='name = "twin"')
    return twin


def day_in_the_life(project, first, second):
    """Every command that writes to a table or to Redis. The logs change between them."""
    project.log("1.csv", crowd(len(USERS)))
    yield ["ingest"]
    yield ["merge"]
    yield ["promote", first, "--force", "--cutoff", day(3)]
    yield ["encode", "--full", "--cutoff", day(6)]
    yield ["publish"]
    project.log("2.csv", crowd(50, seed=1))
    yield ["refresh", "--full", *CUTOFF]
    project.log("2.csv", crowd(40, seed=2))
    yield ["backfill", "--from", "2026-01-01", "--to", "2026-01-09", *CUTOFF]
    project.store.notify_click(USERS[1])
    yield ["refresh", "--clicks", *CUTOFF]
    yield ["forget", USERS[0]]
    yield ["promote", second, "--force", *CUTOFF]
    yield ["rollback", *CUTOFF]
    yield ["plan", "--full", *CUTOFF]
    yield ["upkeep"]
    yield ["retire", second]


def assert_as_after_a_clean_run(project, tmp_path, disturb):
    versions = project.new_model(), project.new_model()
    clean = twin_of(project, tmp_path / "clean")
    for command, _ in zip(day_in_the_life(project, *versions), day_in_the_life(clean, *versions), strict=True):
        clean.run(*command)
        disturb(command)
        assert project.timelines() == clean.timelines(), command
        if clean.run("models")["live"]:
            assert project.run("models") == clean.run("models"), command
            assert_same_vectors(project.vectors(USERS), clean.vectors(USERS))
    assert project.run("status")["pending_clicks"] == 0


def killed_while_it_writes(project, command):
    rng = random.Random(command[0])

    def activity():
        files = {Path(folder, name) for folder, _, names in os.walk(project.folder) for name in names}
        return files, project.redis.info("persistence")["rdb_changes_since_last_save"]

    # Most of a command's time is start-up, when a kill proves nothing: so wait for its first write.
    for longest in (0.01, 0.3):
        before, process = activity(), project.spawn(*command)
        while process.poll() is None and activity() == before:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, longest))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    return project.run(*command)


def twice_at_once(project, command):
    for process in [project.spawn(*command, "--json") for _ in range(2)]:
        output, errors = process.communicate()
        assert process.returncode == 0, errors
    return json.loads(output)


@pytest.mark.slow
def test_any_command_can_be_killed_at_random_moments_and_rerun(project, tmp_path):
    assert_as_after_a_clean_run(project, tmp_path, partial(killed_while_it_writes, project))


@pytest.mark.slow
def test_any_command_can_run_twice_at_once(project, tmp_path):
    assert_as_after_a_clean_run(project, tmp_path, partial(twice_at_once, project))


@pytest.mark.slow
@pytest.mark.parametrize("disturb", [killed_while_it_writes, twice_at_once])
def test_commands_that_make_models_and_files_end_as_a_clean_run_does(project, disturb):
    project.configure(model="finetune_epochs = 1\nbatch_tokens = 2048")
    project.log("1.csv", crowd(100, 60))
    project.load()

    def results(run, folder):
        trained = run(["train"])
        version, manifest = trained["model_version"], project.warehouse.models.manifest
        run(["predict", "--model", version, "--from", trained["trained_until"], "--out", folder / "out.parquet"])
        run(["evaluate", "--model", version, "--out", folder])
        run(["export", version, folder / "export"])
        scores = Scorer.load(folder / "export").score(None, [], {"timestamp": day(9)}, [{"item_id": "a"}])
        lift = json.loads((folder / "report.json").read_text())["lift"]
        return manifest(version).checksums, pq.read_table(folder / "out.parquet"), lift, scores.tolist()

    clean = results(lambda command: project.run(*command), project.folder / "clean")
    assert results(partial(disturb, project), project.folder / "disturbed") == clean


def test_failure_just_before_or_after_any_commit_is_mended_by_a_rerun(project, tmp_path, monkeypatch):
    from longhist.jobs.warehouse.table import Table

    commit = Table.commit

    def interrupted(command):
        for commits_first in (False, True):

            def fail(*arguments, commits_first=commits_first, **notes):
                if commits_first:
                    commit(*arguments, **notes)
                raise OSError("No space left on device")

            with monkeypatch.context() as patch:
                patch.setattr(Table, "commit", fail)
                project.invoke(*command)
        project.run(*command)

    assert_as_after_a_clean_run(project, tmp_path, interrupted)


def test_shard_that_is_stopped_resumes_from_its_last_part(project, monkeypatch):
    from longhist.model.inference.encoding import BatchEncoder

    project.log("1.csv", crowd(30))
    project.load()
    planned = project.run("plan", "--model", project.new_model())["plan"]
    encode_each = BatchEncoder.encode_each

    def pre_empted(*arguments):
        yield from itertools.islice(encode_each(*arguments), 2)
        raise OSError("pre-empted")

    with monkeypatch.context() as patch:
        patch.setattr("longhist.jobs.refresh.encode.USERS_AT_ONCE", 10)
        patch.setattr("longhist.jobs.refresh.encode.PART_SECONDS", 0)
        patch.setattr(BatchEncoder, "encode_each", pre_empted)
        project.fail("encode", "--plan", planned)
    report = project.run("encode", "--plan", planned)
    assert (report["encoded"], report["unchanged"]) == (10, 20)


@pytest.mark.slow
def test_full_disk_fails_in_plain_words_and_loses_nothing(project, tmp_path):
    disk = project.folder / "warehouse"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")

    def with_little_room(command):
        for room in (0, 12_000):
            (disk / "ballast").write_bytes(bytes(max(0, shutil.disk_usage(disk).free - room)))
            result = project.invoke(*command)
            (disk / "ballast").unlink()
            assert result.exit_code == 0 or "No space left" in result.stderr, result.output
        project.run(*command)

    try:
        assert_as_after_a_clean_run(project, tmp_path, with_little_room)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_publish_of_a_million_vectors_that_is_cut_short_never_reports_success(tmp_path):
    server, count = Server(tmp_path), 1_000_000
    project = Project(tmp_path / "project", server.url)
    try:
        version = project.serve()
        users = [f"puid:{number}" for number in range(count)]
        now = to_micros(datetime.fromisoformat(day(9)))
        same = {"state": "encoded", "cutoff": now, "timelines_version": 0, "last_event_at": now - 1, "written_at": now}
        same |= {"fingerprint": 1, "vector": np.ones(32, "<f2").tobytes()}
        columns = {"slot": slots.of(users), "user": users} | {
            name: pa.repeat(value, count) for name, value in same.items()
        }
        vectors = project.warehouse.vectors
        vectors.commit(vectors.folder(version).write([pa.table(columns).select(VECTOR_SCHEMA.names).sort_by("slot")]))

        def fill(policy):
            server.client.config_set("maxmemory-policy", policy)
            server.client.config_set("maxmemory", server.client.info("memory")["used_memory"])

        def restart():
            server.kill()
            server.start()

        with contextlib.closing(Server(tmp_path).client) as other:
            faults = [
                restart,
                server.kill,
                lambda: fill("noeviction"),
                lambda: fill("volatile-lru"),
                lambda: server.client.execute_command("REPLICAOF", "127.0.0.1", other.config_get("port")["port"]),
            ]
            for fault in faults:
                restart()
                process = project.spawn("publish")
                eventually(lambda: server.client.dbsize() > count // 2)
                fault()
                _, errors = process.communicate()
                assert process.returncode == 1, errors
                assert "Traceback" not in errors
                with pytest.raises(StoreError):
                    project.store.get(users[0], model_version=version)
            other.shutdown(nosave=True)
        restart()
        assert project.run("publish")["written"] == count
        assert all(project.vectors(users[::997]).values())
    finally:
        server.kill()


@pytest.mark.slow
def test_bot_with_ten_million_events_changes_nobody_elses_vector(project):
    project.log("people.csv", crowd(len(USERS)))
    project.load()
    version = project.serve(*CUTOFF)
    before, count = project.vectors(USERS), 10_000_000
    times = to_micros(datetime.fromisoformat(day(0))) // 1000 + np.arange(count) * 50
    bot = pa.table({"timestamp": times, "puid": pa.repeat("bot", count), "surface": pa.repeat("feed", count)})
    pyarrow.csv.write_csv(bot, project.folder / "logs/bot.csv")
    report = project.run("refresh", *CUTOFF)
    assert (report["encoded"], report["tokens"]) == (1, 8192)
    assert project.store.get("puid:bot", model_version=version) is not None
    assert_same_vectors(project.vectors(USERS), before)


def test_damaged_files_are_named_and_a_damaged_record_is_overwritten(project):
    project.log("1.csv", [event("1", 1)])
    project.load()
    version = project.serve()
    (key,) = (key for key in project.redis.keys("*") if project.redis.get(key).startswith(b"LH"))
    project.redis.setrange(key, 60, b"!!")
    with pytest.raises(StoreError, match="damaged"):
        project.store.get("puid:1")
    project.run("publish")
    assert project.store.get("puid:1") is not None

    project.log("2.csv", [event("2", 1)])
    weights = project.warehouse.models.folder(version) / "offline.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    assert f"{weights} is damaged" in project.fail("refresh")
    file = project.warehouse.timelines.pin().files[0]
    os.truncate(file.uri, 100)
    assert file.path in project.fail("refresh")


def test_no_pickle_is_loaded_from_a_model_or_a_table(project):
    project.log("1.csv", crowd(30, 12))
    project.load()
    version, folder = project.run("train")["model_version"], project.folder / "export"
    loaded, listening = [], True
    sys.addaudithook(lambda name, what: listening and name == "pickle.find_class" and loaded.append(what))
    try:
        project.run("train", "--pretrained-by", version)
        project.run("promote", version)
        project.run("export", version, folder)
        Scorer.load(folder).score(project.store.get(USERS[0]), [], {}, [{"item_id": "a"}])
        assert loaded == []
        pickle.loads(pickle.dumps(Path()))
        assert loaded
    finally:
        listening = False  # a hook cannot be removed


def test_machines_time_zone_changes_nothing(project):
    project.put("1.csv", "timestamp,puid,surface\n2026-01-01 23:30:00,1,feed\n")
    for command in (["ingest"], ["merge"], ["inspect", "puid:1", "--cutoff", "2026-01-02"]):
        output, errors = project.spawn(*command, TZ="America/Los_Angeles").communicate()
    assert "1 events before the cutoff" in output, errors
    assert "2026-01-01 23:30:00" in output


def test_three_weeks_of_operations_end_as_a_build_from_scratch(project, tmp_path):
    from longhist.jobs.simulation import simulate

    made = simulate(tmp_path / "world", users=25, days=21, mean_events=80, end=datetime.fromisoformat(day(21)), seed=3)
    arriving = sorted(made.folder.glob("logs/*/*.csv"), key=lambda file: file.name)
    users = [f"{kind}{number}" for kind in ("puid:", "uniq:d") for number in range(1, 26)]

    def configure(each, name):
        each.file.write_text(
            f'name = "{name}"\n{made.config}\n[model]\nsize = "tiny"\n[redis]\nurl = "{each.redis_url}"\n'
        )

    configure(project, "longhist")
    first, second = project.serve("--cutoff", day(-2)), project.new_model()
    today, erased, faults, stop = 0, set(), [], threading.Event()

    def ranker():
        known, store = set(), project.store
        while not stop.wait(0.02):
            try:
                found = dict(zip(users, store.get_many(users), strict=True))
                held = {user: vector for user, vector in found.items() if vector}
                assert len({vector.model_version for vector in held.values()}) <= 1, "a mix of versions"
                assert all(v.last_event_at < v.cutoff <= datetime.fromisoformat(day(today - 2)) for v in held.values())
                assert known - erased <= held.keys(), "a gap"
                known |= held.keys()
            except Exception as error:
                faults.append(error)

    reader = threading.Thread(target=ranker)
    reader.start()
    try:
        for today in range(1, 22):
            for file in (file for file in arriving if file.stem == day(today - 1)[:10]):
                project.put(f"{file.parent.name}/{file.name}", file.read_bytes())
            cutoff = ["--cutoff", day(today - 2)]
            project.run("refresh", *cutoff, *(["--full"] if today % 7 == 0 else []))
            if today % 7 == 0:
                project.run("upkeep")
            elif today == 6:
                wrong = project.folder / "logs/events/2026-01-03.csv"
                wrong.write_text(wrong.read_text().replace("phone", "tablet"))
                assert project.run("backfill", "--from", "2026-01-03", "--to", "2026-01-03", *cutoff)["encoded"]
            elif today == 10:
                project.run("promote", second, "--force", *cutoff)
            elif today == 13:
                project.run("rollback", *cutoff)
            elif today == 16:
                erased.add(next(user for user, found in project.vectors(users).items() if found))
                project.run("forget", *erased)
    finally:
        stop.set()
        reader.join()
    assert faults == []

    scratch = twin_of(project, tmp_path / "scratch")
    configure(scratch, "twin")
    scratch.run("forget", *erased)
    scratch.load()
    for version in (second, first):
        scratch.run("promote", version, "--force", *cutoff)
        assert_same_vectors(project.vectors(users, version), scratch.vectors(users, version))
    assert sum(map(bool, project.vectors(users).values())) > 15
    assert project.store.live_version() == first

"""Everything at once, with kills, under a reader. LONGHIST_SOAK_MINUTES sets how long; `make soak` gives it 30."""

import json
import os
import random
import re
import shutil
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from forked import run_forked
from project import Project, assert_same_vectors, event

from longhist.featurestore import digest

MINUTES = float(os.environ.get("LONGHIST_SOAK_MINUTES", "3"))
ROUND_SECONDS = float(os.environ.get("LONGHIST_SOAK_ROUND_SECONDS", "15"))  # all jobs start together, this often
KILLED_SHARE = 0.25
ATTEMPTS = 3  # at a failure that tells the user to run the command again, as Airflow would
REGULARS = [f"regular-{number}" for number in range(30)]
LEAVERS = [f"leaver-{number:04}" for number in range(round(MINUTES * 60 / ROUND_SECONDS) + 5)]


class Soak:
    """Each public method is one round of a job, which has a thread and a seeded generator of its own."""

    def __init__(self, project):
        self.project, self.versions = project, [project.new_model() for _ in range(3)]
        self.users, self.files = [*REGULARS, *LEAVERS], 0
        self.asked_to_leave, self.forgotten = set(), set()
        self.faults, self.counts, self.seconds = [], Counter(), {}
        self.stop = threading.Event()
        self.cutoffs = {}  # the latest that the reader has seen, by version and user

    def deliver(self, rng, users, events_each):
        """Late rows too, and rows of users who have been forgotten since they happened."""
        self.files += 1
        rows = [
            event(user, rng.uniform(0, 30), f"i{rng.randrange(50)}", text=f"for {user}", clicked=rng.randrange(2))
            for user in users
            for _ in range(events_each)
        ]
        self.project.log(f"{self.files}.csv", rows)

    def run(self, rng, *command):
        """Until it succeeds. A kill comes at any point of the time that the command took when it last ran."""
        name, failures = " ".join(word for word in command if word in (command[0], "--clicks", "--full")), 0
        while True:
            kill_after = rng.uniform(0, self.seconds.get(name, 1)) if rng.random() < KILLED_SHARE else None
            began = time.monotonic()
            code, output = run_forked(self.project.file, *command, "--json", kill_after=kill_after)
            self.counts["killed" if code is None else "retried" if code else name] += 1
            if code == 0:
                self.seconds[name] = time.monotonic() - began
                return json.loads(next(line for line in output.splitlines() if line.startswith("{")))
            if code is not None:
                failures += 1
                print(f"{' '.join(command)} failed:\n{output}")
                assert re.search("[Rr]un (it|this|the job) again", output), (command, output)
                assert failures < ATTEMPTS, (command, output)

    def clicks(self, rng):
        with self.project.store as store:
            for user in rng.sample(sorted({*self.users} - self.asked_to_leave), 5):
                store.notify_click(f"puid:{user}")
        self.run(rng, "refresh", "--clicks")

    def daily(self, rng):
        """As the DAG does it. `ingest` is killed less often than the rest, since each of those runs starts a JVM."""
        self.users.append(f"newcomer-{self.files}")
        self.deliver(rng, [*rng.sample(self.users, 10), self.users[-1]], 2)
        if rng.random() < 0.1:
            self.run(rng, "ingest")
        self.project.run("ingest")
        self.run(rng, "merge")
        planned = self.run(rng, "plan")
        for shard in planned["shards"]:
            self.run(rng, "encode", "--plan", planned["plan"], "--shard", shard)
        for shard in rng.sample(["0/2", "1/2"], 2):
            self.run(rng, "publish", "--shard", shard)

    def weekly(self, rng):
        self.run(rng, "encode", "--full")
        self.run(rng, "publish")

    def upkeep(self, rng):
        self.run(rng, "upkeep")

    def erasures(self, rng):
        self.asked_to_leave.add(user := LEAVERS[len(self.forgotten)])
        assert self.run(rng, "forget", f"puid:{user}")["forgotten"] == 1
        self.forgotten.add(user)

    def rollouts(self, rng):
        rollout = self.project.warehouse.rollout.state()
        if len(rollout.lineage) > 1 and not rollout.rolled_back and rng.random() < 0.3:
            self.run(rng, "rollback")
        else:
            version = rng.choice([version for version in self.versions if version != rollout.live])
            self.run(rng, "promote", version, "--force", "--retire-old")

    def read(self, store):
        users, forgotten = list(self.users), set(self.forgotten)
        found = dict(zip(users, store.get_many(f"puid:{user}" for user in users), strict=True))
        held = {user: vector for user, vector in found.items() if vector}
        (version,) = {vector.model_version for vector in held.values()}
        expected = {*REGULARS, *LEAVERS, *(user for known, user in self.cutoffs if known == version)}
        assert expected - self.asked_to_leave - held.keys() == set(), "a gap"
        assert forgotten & held.keys() == set(), "a forgotten user is served"
        for user, vector in held.items():
            assert vector.last_event_at < vector.cutoff <= datetime.now(UTC) - timedelta(days=2), "inside the lag"
            assert vector.cutoff >= self.cutoffs.get((version, user), vector.cutoff), "a cutoff went back"
            self.cutoffs[version, user] = vector.cutoff
        assert store.recent(f"puid:{REGULARS[0]}"), "a gap in recent events"
        assert not any(store.recent(f"puid:{user}") for user in sorted(forgotten)[-2:]), "forgotten events are served"
        self.counts["reads"] += 1

    def everything_at_once(self):
        began, store = time.monotonic(), self.project.store
        jobs_ended = threading.Event()

        def repeat(job):
            rng = random.Random(job.__name__)
            while not self.stop.wait(-(time.monotonic() - began) % ROUND_SECONDS + rng.uniform(0, 2)):
                job(rng)

        def keep_reading(_):
            while not jobs_ended.wait(0.25):
                self.read(store)

        def start(target, job):
            def noting_faults():
                try:
                    target(job)
                except Exception as error:
                    self.faults.append(error)
                    self.stop.set()

            thread = threading.Thread(target=noting_faults)
            thread.start()
            return thread

        reader = start(keep_reading, None)
        jobs = [self.clicks, self.daily, self.weekly, self.upkeep, self.erasures, self.rollouts]
        threads = [start(repeat, job) for job in jobs]
        self.stop.wait(60 * MINUTES)
        self.stop.set()
        for thread in threads:
            thread.join()
        jobs_ended.set()
        reader.join()


@pytest.mark.slow
@pytest.mark.timeout(60 * MINUTES + 1800)
def test_everything_at_once_with_kills_ends_as_a_build_from_scratch_with_no_erased_byte(project, tmp_path, monkeypatch):
    project.redis_url += "?socket_timeout=60"  # a busy machine is not an outage
    sharded = "recent_events = true\npublish_shards = 2"
    project.configure(redis=sharded, more='[storage]\nvacuum_after = "0s"\n[encode]\nshards = 2')
    soak = Soak(project)
    soak.deliver(random.Random(0), soak.users, 5)
    project.load()
    project.run("promote", soak.versions[0], "--force")
    soak.everything_at_once()
    print(dict(soak.counts))
    if soak.faults:
        raise ExceptionGroup("The soak met faults", soak.faults)
    assert all(soak.counts[name] for name in ("killed", "reads", "refresh --clicks", "upkeep", "forget", "promote"))

    cutoff = ["--cutoff", (datetime.now(UTC) - timedelta(days=2)).isoformat()]
    project.run("refresh", "--clicks", *cutoff)
    project.run("refresh", "--full", *cutoff)
    monkeypatch.setattr("longhist.jobs.warehouse.pins.PRESUMED_DEAD_AFTER", timedelta(0))  # killed jobs' pins
    assert project.run("upkeep")["pinned_by"] == []
    assert project.files_holding(*soak.forgotten) == []
    assert project.files_holding(LEAVERS[-1])
    assert project.redis.keys("*leaver*") == project.redis.keys("*clicks*") == []
    assert not any(project.store.recent(f"puid:{user}") for user in soak.forgotten)
    assert not any(project.redis.keys(f"*_seed:{digest(f'puid:{user}').hex()}") for user in soak.forgotten)
    project.run("status")
    assert project.run("audit", "--users", 1000)["outdated"] == 0

    for folder in ("logs", "warehouse/models"):
        shutil.copytree(project.folder / folder, tmp_path / "scratch" / folder)
    scratch = Project(tmp_path / "scratch", project.redis_url)
    scratch.configure(top='name = "scratch"')
    scratch.run("forget", *(f"puid:{user}" for user in soak.forgotten))
    scratch.load()
    assert project.timelines() == scratch.timelines()
    users = [f"puid:{user}" for user in soak.users]
    for version in project.run("models")["served"]:
        scratch.run("promote", version, "--force", *cutoff)
        assert_same_vectors(project.vectors(users, version), scratch.vectors(users, version))
        assert sum(map(bool, project.vectors(users, version).values())) == len(users) - len(soak.forgotten)

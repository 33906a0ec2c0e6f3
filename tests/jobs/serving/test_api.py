"""One server, as a ranker in another language meets it."""

import copy
import json
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from http_server import HttpServer
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import eventually
from project import Project, crowd, day
from redis_servers import Server

from longhist.jobs.errors import UsageError
from longhist.jobs.serving.serve import require_token
from longhist.model import Scorer

SOURCES = '[sources.log]\npath = "logs"\ncatalog = { path = "items.csv" }'
USER = "puid:u1"
CONTEXT = {"timestamp": day(9), "query": "boots"}
ITEM = {"item_id": "new", "text": "red boots", "item_features": ["price=2"], "text_embedding": None}
EVENT = ITEM | {"timestamp": day(8), "surface": "feed", "event_id": "e", "position": 1, "clicked": True, "page": "p"}
SCORE = {"user": USER, "context": CONTEXT, "candidates": ["i1", 7, ITEM]}
TOKEN = "a token for these tests"


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture(scope="module")
def project(tmp_path_factory, redis, spark):
    project = Project(tmp_path_factory.mktemp("serving"), f"{redis.url}?socket_timeout=60&socket_connect_timeout=60")
    project.configure(SOURCES, redis="recent_events = true")
    (project.folder / "items.csv").write_text("item_id,text\n" + "".join(f"i{n},thing{n}\n" for n in range(50)))
    project.log("log.csv", crowd(5, 30))
    project.load()
    project.version = project.serve("--cutoff", day(3))
    return project


@pytest.fixture(scope="module")
def server(project):
    with HttpServer(project) as server:
        yield server


def expected(project, found, recent):
    scorer = Scorer.load(project.warehouse.exports.folder(project.version))
    return pytest.approx(scorer.score(found, recent, CONTEXT, [{"item_id": "i1"}, {"item_id": 7}, ITEM]), abs=1e-6)


def test_scores_are_the_scorers_with_what_redis_holds_or_with_the_events_given(project, server):
    found, recent = project.store.get_with_recent(USER)
    for _ in range(2):  # the second time, the candidates are not embedded again
        reply = server.post("score", **SCORE)
        assert reply == {
            "scores": expected(project, found, recent),
            "model_version": project.version,
            "unavailable": [],
        }
    assert server.post("score", **SCORE, recent_events=[EVENT])["scores"] == expected(project, found, [EVENT])
    assert server.post("score", **SCORE | {"user": "uniq:new"})["scores"] == expected(project, None, [])
    assert server.post("score", **SCORE | {"candidates": []})["scores"] == []


def test_reply_is_the_same_however_the_body_comes_and_whoever_else_is_asking(server):
    body, alone = json.dumps(SCORE).encode(), server.post("score", **SCORE)

    def ask(number):
        content = iter([body[:9], b" " * 300_000, body[9:]]) if number % 3 == 0 else body
        kind = "application/json" + ("; charset=utf-8" if number % 3 == 1 else "")
        return server.client.post("/v1/score", content=content, headers={"content-type": kind}).json()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(ask, range(18))) == [alone] * 18


def test_reply_says_how_much_of_its_time_was_the_models(server):
    reply = server.client.post("/v1/score", json=SCORE)
    milliseconds = float(reply.headers["server-timing"].removeprefix("model;dur="))
    assert 0 < milliseconds < 1000 * reply.elapsed.total_seconds()


def test_recorded_events_count_once_and_only_a_click_asks_for_a_refresh(project, server):
    user, shown = "puid:recorded", EVENT | {"clicked": False}
    assert [server.post("events", user=user, events=[shown])["recorded"] for _ in range(2)] == [1, 0]
    assert project.redis.zscore("longhist:{clicks}:pending", user) is None
    server.post("events", user=user, events=[{"timestamp": day(8.5), "impression_id": "e"}])
    assert project.redis.zscore("longhist:{clicks}:pending", user)
    assert server.post("score", **SCORE | {"user": user})["scores"] == expected(project, None, [EVENT])


@pytest.mark.parametrize(
    ("path", "change", "status", "field"),
    [
        ("score", {"user": "42"}, 422, "user"),
        ("score", {"candidats": []}, 422, "candidats"),
        ("score", {"candidates": ["i1", {"id": "i2"}]}, 422, "candidates[1]"),
        ("score", {"candidates": [{"text": 5}]}, 422, "candidates[0].text"),
        ("score", {"candidates": [1] * 10_001}, 422, "candidates"),
        ("score", {"context": {"surface": "query"}}, 422, "context.surface"),
        ("score", {"context": {"timestamp": "noon"}}, 422, "context.timestamp"),
        ("score", {"recent_events": [EVENT, {"surface": "feed"}]}, 422, "recent_events[1].timestamp"),
        ("score", {"recent_events": [EVENT | {"surface": "null"}]}, 422, "recent_events[0]"),
        ("score", {"model_version": "other"}, 404, "model_version"),
        ("score", {"context": {"query": "x" * 9_000_000}}, 413, "body"),
        ("events", {"events": [EVENT | {"position": 0}]}, 422, "events[0].position"),
        ("events", {"events": [EVENT, EVENT | {"surface": "fed"}]}, 422, "events[1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_refused_by_the_name_of_its_field(server, path, change, status, field):
    refusal = server.post(path, status, **(SCORE if path == "score" else {"user": USER}) | change)
    assert refusal["field"] == field
    assert refusal["error"].startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("body", "headers", "status", "field"),
    [
        (b'{"user": ', {}, 400, "body"),
        (b"", {}, 422, "body"),
        (json.dumps(SCORE), {"content-type": "text/plain"}, 415, "Content-Type"),
        (json.dumps(SCORE), {"host": "ranker.example"}, 403, "Host"),
        ([b" " * 1_000_000] * 9, {}, 413, "body"),
    ],
    ids=["cut short", "empty", "not marked as JSON", "another host", "long, in chunks"],
)
def test_bad_body_or_header_is_refused(server, body, headers, status, field):
    content = iter(body) if isinstance(body, list) else body
    reply = server.client.post("/v1/score", content=content, headers={"content-type": "application/json"} | headers)
    assert (reply.status_code, reply.json()["field"]) == (status, field)


AWKWARD = ["", " ", "null", "\ud800", "\0", "[", "²" * 9, "9999-12-31T23:59-23:59", "feed", 10**400, 1e308, day(8)]
SCALARS = st.sampled_from(AWKWARD) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
COLUMNS = st.sampled_from([*EVENT, "impression_id", "clicked_at", "request_id", "query", "context_features", "\ud800"])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(COLUMNS, SCALARS, max_size=3)


@settings(max_examples=200)
@given(st.sampled_from(["top", "context", "candidate", "recent", "record"]), st.data())
def test_any_value_anywhere_gets_an_answer_and_poisons_no_later_request(server, where, data):
    score = copy.deepcopy(SCORE) | {"user": "puid:fuzzed", "recent_events": [dict(EVENT)]}
    record = {"user": "puid:fuzzed", "events": [dict(EVENT)]}
    places = [score, score["context"], score["candidates"][2], score["recent_events"][0], record["events"][0]]
    place = dict(zip(["top", "context", "candidate", "recent", "record"], places, strict=True))[where]
    place[data.draw(st.sampled_from([*score, "model_version"]) if where == "top" else COLUMNS)] = data.draw(VALUES)

    path, body = ("/v1/events", record) if where == "record" else ("/v1/score", score)
    reply = server.client.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
    assert reply.status_code in (200, 404, 422), "".join(server.log)
    assert all(0 <= chance <= 1 for chance in reply.json().get("scores", []))
    if where == "record":
        assert server.post("score", **SCORE | {"user": "puid:fuzzed"})["unavailable"] == []


def test_schema_describes_both_calls(server):
    schema = server.client.get("/openapi.json").json()
    assert {"/v1/score", "/v1/events", "/healthz", "/metrics"} == set(schema["paths"])
    assert schema["components"]["schemas"]["ScoreRequest"]["required"] == ["user", "context", "candidates"]


def test_without_redis_it_scores_says_so_counts_it_and_recovers(project, server, redis):
    whole, found = server.post("score", **SCORE), project.store.get(USER)
    for key in project.redis.keys("*:_seed:covered"):
        project.redis.delete(key)
    reply = server.post("score", **SCORE)
    assert (reply["unavailable"], reply["scores"]) == (["recent_events"], expected(project, found, []))

    redis.kill()
    reply = server.post("score", **SCORE)
    assert (reply["unavailable"], reply["scores"]) == (["vector", "recent_events"], expected(project, None, []))
    assert "cannot be reached" in server.post("events", 503, user=USER, events=[EVENT])["error"]
    assert server.live() == project.version
    assert [server.metric(f'unavailable_total{{input="{name}"}}') for name in ("vector", "recent_events")] == [1, 2]

    redis.start()
    project.run("publish")
    assert server.post("score", **SCORE) == whole


def test_it_follows_the_rollout_and_keeps_its_version_while_the_next_cannot_be_loaded(project, server):
    new = project.new_model()
    project.run("export", new)
    weights = project.warehouse.exports.folder(new) / "towers.safetensors"
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-1])
    project.run("promote", new, "--force", "--cutoff", day(3))
    eventually(lambda: server.metric("problems") == 1)
    assert server.post("score", **SCORE)["model_version"] == project.version

    weights.write_bytes(sound)
    eventually(lambda: server.live() == new)
    replies = [server.post("score", **SCORE, model_version=version) for version in (None, project.version)]
    assert [(reply["model_version"], reply["unavailable"]) for reply in replies] == [(new, []), (project.version, [])]
    project.run("rollback", "--cutoff", day(3))
    project.run("retire", new)
    eventually(lambda: server.client.get("/healthz").json()["served"] == [project.version] == [server.live()])
    server.post("score", 404, **SCORE, model_version=new)


def test_address_beyond_loopback_needs_a_token(project, monkeypatch):
    monkeypatch.delenv("LONGHIST_SERVE_TOKEN", raising=False)
    for host in ("127.0.0.1", "::1", "localhost"):
        require_token(host)
    for host in ("0.0.0.0", "::", "", "ranker.example"):
        with pytest.raises(UsageError, match="needs a token"):
            require_token(host)
    monkeypatch.setenv("LONGHIST_SERVE_TOKEN", "short")
    assert "at least 16" in project.fail("serve", exit_code=2)


@pytest.mark.slow
def test_workers_share_a_token_and_their_counts_and_drain_on_sigterm(project):
    with HttpServer(project, "--workers", 2, "--drain", 3, LONGHIST_SERVE_TOKEN=TOKEN) as server:
        assert server.live() == project.version
        for header in ({}, {"authorization": f"Bearer {TOKEN}!"}):
            assert server.client.post("/v1/score", json=SCORE, headers=header).status_code == 401
            assert server.client.get("/metrics", headers=header).status_code == 401
        server.client.headers["authorization"] = f"Bearer {TOKEN}"
        assert server.client.get("/openapi.json").json()["security"] == [{"token": []}]
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda _: server.post("score", **SCORE), range(40)))
        eventually(lambda: server.metric("scored_total") == 40)

        def ends_after_the_listener_has_closed():
            yield json.dumps(SCORE).encode()[:-1]
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: any("Waiting for conn" in line for line in server.log))
            yield b"}"

        body, headers = ends_after_the_listener_has_closed(), {"content-type": "application/json"}
        assert len(server.client.post("/v1/score", content=body, headers=headers).json()["scores"]) == 3
        assert server.process.wait(240) == 0


@pytest.mark.slow
def test_server_with_no_live_version_waits_and_one_with_too_much_work_sheds_some(project, tmp_path, redis_url):
    with HttpServer(Project(tmp_path, redis_url)) as server:
        assert server.client.get("/healthz").status_code == 503
        assert "longhist promote" in server.post("score", 503, **SCORE)["error"]
        server.post("events", 409, user=USER, events=[EVENT | {"clicked": False}])
        assert server.post("events", user=USER, events=[EVENT]) == {"recorded": 0}
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(240) == 0

    with HttpServer(project, "--max-wait", 0.005) as server, ThreadPoolExecutor(64) as threads:
        bodies = [SCORE | {"candidates": [f"{number}-{n}" for n in range(3000)]} for number in range(64)]
        replies = list(threads.map(lambda body: server.client.post("/v1/score", json=body), bodies))
        assert {(reply.status_code, reply.headers.get("retry-after")) for reply in replies} == {(200, None), (503, "1")}
        eventually(lambda: server.client.post("/v1/score", json=SCORE).is_success)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("go") is None, reason="go is not installed: `make .tools`")
def test_go_program_in_the_docs_scores_and_records(project, server, tmp_path):
    page = (Path(__file__).parents[3] / "docs/serving.md").read_text()
    (tmp_path / "main.go").write_text(re.search(r"```go\n(.*?)```", page, re.DOTALL)[1])
    environment = os.environ | {"LONGHIST_URL": server.url, "CGO_ENABLED": "0", "GOPROXY": "off"}
    run = subprocess.run(["go", "run", "main.go"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    before, after = (line.split(maxsplit=1) for line in run.stdout.splitlines())
    assert before[0] == after[0] == project.version
    assert before[1] != after[1]
    assert [row.get("impression_id") is None for row in project.store.recent("puid:42")] == [True, False]

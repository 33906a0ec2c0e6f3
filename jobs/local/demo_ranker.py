"""The demo's ranker. Like one in any language, it talks to `longhist serve` over HTTP."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx

from longhist.featurestore import VectorStore
from longhist.jobs.errors import JobError
from longhist.jobs.local.child_process import LONGHIST
from longhist.jobs.local.servers import HOST, free_port, is_listening, serve, wait_until
from longhist.jobs.local.stack import Stack
from longhist.jobs.serving.settings import TOKEN_VARIABLE

CANDIDATES = 6
CONTEXT_FIELDS = ("surface", "query", "page", "device", "context_features")
ITEM_FIELDS = ("item_id", "text", "item_features")
TIMEOUT_SECONDS = 60  # the defaults are for servers that do not share their cores with Airflow


@dataclass(frozen=True)
class Ranking:
    server: str
    user: str
    vector_width: int
    vector_age_days: float
    recent_events: int
    query: str
    click_probabilities: dict[str, float]


class Ranker:
    """It has no ads of its own, so it reads from Redis those that the user was lately shown."""

    def __init__(self, http: httpx.Client, store: VectorStore, surface: str) -> None:
        self._http, self._store, self._surface = http, store, surface

    def click(self, user: str) -> None:
        """The user is shown their latest ad again, and clicks it."""
        ad = _fields(self._ads(user)[-1], (*CONTEXT_FIELDS, *ITEM_FIELDS))
        self._post("/v1/events", user=user, events=[ad | {"timestamp": datetime.now(UTC).isoformat(), "clicked": True}])

    def rank(self, user: str) -> Ranking:
        ads = self._ads(user)
        context = _fields(ads[-1], CONTEXT_FIELDS)
        candidates = list({ad["text"]: _fields(ad, ITEM_FIELDS) for ad in ads}.values())[-CANDIDATES:]
        reply = self._post("/v1/score", user=user, context=context, candidates=candidates)
        found = self._store.get(user, model_version=reply["model_version"])
        if found is None or reply["unavailable"]:
            raise JobError(f"Redis gave the server no vector or no recent events for {user}.")
        ranked = sorted(zip(reply["scores"], (candidate["text"] for candidate in candidates), strict=True))
        return Ranking(
            server=str(self._http.base_url),
            user=user,
            vector_width=len(found.vector),
            vector_age_days=found.age / timedelta(days=1),
            recent_events=len(self._store.recent(user)),
            query=context.get("query", ""),
            click_probabilities={ad: chance for chance, ad in reversed(ranked)},
        )

    def _ads(self, user: str) -> list[dict[str, Any]]:
        return [dict(event) for event in self._store.recent(user) if event["surface"] == self._surface]

    def _post(self, path: str, **body: object) -> Any:
        response = self._http.post(path, json=body)
        if response.is_error:
            raise JobError(f"longhist serve answered {path} with {response.status_code}: {response.text}")
        return response.json()


@contextlib.contextmanager
def demo_ranker(stack: Stack) -> Iterator[Ranker]:
    """Start `longhist serve` on the stack's Redis, and wait until it has loaded the live version."""
    port, redis_url = free_port(), str(stack.redis_url)
    arguments = [*LONGHIST, "serve", f"--config={stack.config.file}", f"--port={port}", "--drain=0"]
    environment = os.environ | {
        "LONGHIST_REDIS_URL": f"{redis_url}?socket_timeout={TIMEOUT_SECONDS}",
        TOKEN_VARIABLE: "",
    }
    with (
        serve("serve", [*arguments, f"--max-wait={TIMEOUT_SECONDS}"], stack.airflow.home, environment) as server,
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=TIMEOUT_SECONDS, trust_env=False) as http,
        VectorStore.from_url(redis_url, timeout=TIMEOUT_SECONDS) as store,
    ):
        wait_until(lambda: is_listening(port) and http.get("/healthz").is_success, [server], "longhist serve")
        yield Ranker(http, store, stack.config.ads_surfaces[0])


def _fields(event: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: event[name] for name in names if event.get(name) is not None}

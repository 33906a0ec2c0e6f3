"""The HTTP API of one worker."""

import contextlib
import gc
from collections.abc import AsyncIterator, Mapping
from typing import Any

import torch
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.background import BackgroundTask
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from longhist.featurestore import AsyncVectorStore
from longhist.jobs.config import load_config
from longhist.jobs.serving import metrics
from longhist.jobs.serving.gate import Gate
from longhist.jobs.serving.inputs import InputReader
from longhist.jobs.serving.live import LiveScorer, Loaded, Versions
from longhist.jobs.serving.problems import RefusedError, explain_failures
from longhist.jobs.serving.queue import Job, ScoringQueue
from longhist.jobs.serving.schema import EventsReply, EventsRequest, Health, Problem, ScoreReply, ScoreRequest
from longhist.jobs.serving.settings import GPU_BATCH, MAX_BODY_BYTES, Settings, token
from longhist.jobs.serving.shortcut import SCORE_PATH, ScoreShortcut
from longhist.model.fast.precision import find_device

REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is at fault."},
    503: {"model": Problem, "description": "Overloaded, or not ready. Send it again later, or to another server."},
}


def create_app() -> Gate:
    settings = Settings.from_environment()
    config = load_config(settings.config_file)
    torch.set_num_threads(settings.threads)
    store = AsyncVectorStore.from_url(config.redis.url.get_secret_value(), config.name)
    reader, models = InputReader(store), LiveScorer(config, device=settings.device, cache_bytes=settings.cache_mb << 20)
    queue = ScoringQueue(GPU_BATCH if find_device(settings.device).type == "cuda" else 1, settings.max_wait)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        gc.freeze()  # a full collection over torch's modules would stall requests for a tenth of a second
        with models, queue:
            async with store:
                yield

    app = FastAPI(title="longhist", version="1", lifespan=lifespan, responses=REFUSALS, docs_url=None, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)  # for a body of no stated length
    explain_failures(app)

    @app.post(SCORE_PATH, response_model=ScoreReply, operation_id="score")
    async def score(request: ScoreRequest) -> Response:
        """Score candidates for a user."""
        model, given = _model(models.versions, request.get("model_version")), request.get("recent_events")
        version, context = model.scorer.model_version, _on_an_ads_surface(request["context"], model)
        inputs = await reader.read(request["user"], version, with_events=given is None)
        events = inputs.recent_events if given is None else given
        job = Job(model, inputs.found, events, context, request["candidates"])
        scores = queue.score_here(job) if gate.in_flight == 1 else await queue.score(job)
        reply = ScoreReply(scores=scores.tolist(), model_version=version, unavailable=inputs.unavailable)
        timing = {"Server-Timing": f"model;dur={1000 * job.model_seconds:.3f}"}
        return Response(
            to_json(reply), headers=timing, media_type="application/json", background=BackgroundTask(_count, job)
        )

    @app.post("/v1/events", operation_id="record")
    async def record(request: EventsRequest) -> EventsReply:
        """Record a user's events, all or none, and ask for a refresh if one is a click. It is safe to send again."""
        user, events, recorded = request["user"], request["events"], 0
        clicks = [
            event.get("impression_id") is not None or event.get("clicked") or event.get("clicked_at")
            for event in events
        ]
        if config.redis.recent_events:
            try:
                recorded = await store.record(user, events)
            except ValueError as error:
                field, _, reason = str(error).partition(": ")
                raise RefusedError(422, reason, field) from None
        elif not all(clicks):
            raise RefusedError(409, "only clicks are taken, unless `recent_events = true` under [redis].", "events")
        if any(clicks):
            await store.notify_click(user)
        return EventsReply(recorded=recorded)

    @app.get("/healthz", operation_id="health")
    async def health() -> Health:
        """200 once it can score, which it can without Redis."""
        versions = models.versions
        if versions.live is None:
            raise RefusedError(503, "No model version is loaded. The server's log says why.")
        return Health(model_version=versions.live.scorer.model_version, served=list(versions.served))

    @app.get("/metrics", response_class=Response, operation_id="metrics")
    async def show_metrics() -> Response:
        """In Prometheus's text format."""
        return Response(metrics.exposition(models.versions), media_type=CONTENT_TYPE_LATEST)

    if token():
        bearer = {"type": "http", "scheme": "bearer"}
        app.openapi()["components"]["securitySchemes"], app.openapi()["security"] = {"token": bearer}, [{"token": []}]
    gate = Gate(ScoreShortcut(app, score), token())
    return gate


async def _count(job: Job) -> None:
    """Once the reply has gone, which then waits neither for this nor for the job's events to be freed."""
    metrics.SCORED.labels(job.model.scorer.model_version).inc()


def _model(versions: Versions, asked: str | None) -> Loaded:
    if asked and asked in versions.served:
        return versions.served[asked]
    if versions.live is None:
        raise RefusedError(503, " ".join(versions.problems))
    if asked:
        raise RefusedError(404, f"it is not served. Served: {', '.join(versions.served)}.", "model_version")
    return versions.live


def _on_an_ads_surface(context: Mapping[str, Any], model: Loaded) -> dict[str, Any]:
    surface = context.get("surface") or model.manifest.target_surface
    scored = [name for name, kind in model.manifest.surfaces.items() if kind == "ads"]
    if surface not in scored:
        raise RefusedError(422, f"this model version scores ads on {', '.join(scored)}.", "context.surface")
    return {**context, "surface": surface}

"""What is decided from a request's headers, before its body is read; and the timing of every request."""

import hmac
import time
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longhist.jobs.serving.metrics import REQUEST_SECONDS
from longhist.jobs.serving.problems import RefusedError, overloaded, problem, too_large
from longhist.jobs.serving.serve import is_loopback
from longhist.jobs.serving.settings import MAX_BODY_BYTES, MAX_IN_FLIGHT, TOKEN_VARIABLE

PATHS = ("/v1/score", "/v1/events", "/healthz", "/metrics", "/openapi.json")


class Gate:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token, self.in_flight = app, token.encode(), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self.in_flight += 1
        try:
            await (self._refusal(scope) or self._app)(scope, receive, note_status)
        finally:
            self.in_flight -= 1
            path = scope["path"] if scope["path"] in PATHS else "other"
            REQUEST_SECONDS.labels(path, status).observe(time.perf_counter() - start)

    def _refusal(self, scope: Scope) -> Response | None:
        if scope["path"] == "/healthz":
            return None
        headers = Headers(scope=scope)
        if self._token and not self._has_token(headers):
            error = f"Send the server's {TOKEN_VARIABLE} as `Authorization: Bearer TOKEN`."
            return problem(401, error, "Authorization", {"WWW-Authenticate": "Bearer"})
        # A web page can point a name of its own at loopback, and so reach a server that has no token.
        if not self._token and not _names_loopback(headers.get("host", "localhost")):
            return RefusedError(403, "with no token, it must be localhost or a loopback address.", "Host").response
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return too_large()
        return overloaded() if self.in_flight > MAX_IN_FLIGHT and scope["method"] == "POST" else None

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._token)


@lru_cache(maxsize=16)
def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False

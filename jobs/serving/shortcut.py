"""A way around FastAPI's layers for the usual request to score. They cost a sixth of all that serving adds."""

from collections.abc import Awaitable, Callable

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longhist.jobs.serving.problems import EXPECTED_ERRORS, explained
from longhist.jobs.serving.schema import ScoreRequest

SCORE_PATH = "/v1/score"
_BODY = TypeAdapter(ScoreRequest)


class ScoreShortcut:
    """It takes a sound body that came in one piece. Any other goes on to `app`, which finds what is wrong with it."""

    def __init__(self, app: ASGIApp, score: Callable[[ScoreRequest], Awaitable[Response]]) -> None:
        self._app, self._score = app, score

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_score = (scope.get("method"), scope.get("path")) == ("POST", SCORE_PATH)
        if not is_score or Headers(scope=scope).get("content-type") != "application/json":
            await self._app(scope, receive, send)
            return
        first = await receive()
        if request := _sound_body(first):
            try:
                response = await self._score(request)
            except EXPECTED_ERRORS as error:
                response = explained(error)
            await response(scope, receive, send)
            return
        unread = [first]

        async def receive_from_the_start() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_from_the_start, send)


def _sound_body(message: Message) -> ScoreRequest | None:
    try:
        return None if message.get("more_body") else _BODY.validate_json(message.get("body", b""))
    except ValidationError:
        return None

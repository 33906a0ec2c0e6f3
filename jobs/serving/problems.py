"""Every refusal is JSON, with a sentence and the field that it is about. None quotes a value."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from longhist.featurestore import StoreError
from longhist.jobs.serving.queue import OverloadedError
from longhist.jobs.serving.schema import Context, Event, EventsRequest, ScoreRequest
from longhist.jobs.serving.settings import MAX_BODY_BYTES

FIELDS = {name for body in (Context, Event, EventsRequest, ScoreRequest) for name in body.__annotations__}


class RefusedError(Exception):
    def __init__(self, status: int, error: str, field: str | None = None) -> None:
        self.response = problem(status, f"{field}: {error}" if field else error, field)


EXPECTED_ERRORS = (RefusedError, RequestValidationError, HTTPException, OverloadedError, StoreError)


def problem(status: int, error: str, field: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else headers
    return Response(json.dumps({"error": error, "field": field}), status, headers, "application/json")


def overloaded() -> Response:
    return problem(503, "This server is overloaded, and did not handle the request.")


def too_large() -> Response:
    return RefusedError(413, f"it is over {MAX_BODY_BYTES:,} bytes.", "body").response


def explain_failures(app: FastAPI) -> None:
    async def explain(_: Request, error: Exception) -> Response:
        return explained(error)

    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, explain)


def explained(error: Exception) -> Response:
    match error:
        case RefusedError():
            return error.response
        case RequestValidationError():
            return _invalid(error.errors()).response
        case HTTPException(status_code=413):
            return too_large()
        case HTTPException(status_code=400):
            return RefusedError(400, "it is not JSON in UTF-8, or it is nested too deeply.", "body").response
        case HTTPException():
            return problem(error.status_code, error.detail, headers=error.headers)
        case OverloadedError():
            return overloaded()
    return problem(503, str(error))


def _invalid(faults: Sequence[Mapping[str, Any]]) -> RefusedError:
    """A value that fits no branch of a union has a fault for each. The one that got furthest says the most."""
    fault = max(faults, key=lambda fault: (len(_path(fault)), not fault["type"].endswith("_type")))
    if fault["type"] == "json_invalid":
        return RefusedError(400, f"it is not JSON: {fault['ctx']['error']}, at character {fault['loc'][1]}.", "body")
    if isinstance(fault["input"], bytes):
        return RefusedError(415, "it must be application/json.", "Content-Type")
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in _path(fault))
    return RefusedError(422, fault["msg"].removeprefix("Value error, ").rstrip(".") + ".", field[1:] or "body")


def _path(fault: Mapping[str, Any]) -> list[str | int]:
    """Without pydantic's names for the branches of a union."""
    unknown_key = fault["type"] == "extra_forbidden"
    return [step for step in fault["loc"][1:] if isinstance(step, int) or step in FIELDS or unknown_key]

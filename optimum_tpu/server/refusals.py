"""Answers a request that a route refused or never got: an error, in the shape of its protocol."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from optimum_tpu.server.bodies import asks_for_generation
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.responses import error_response
from optimum_tpu.server.service import service_of

Fault = Mapping[str, Any]  # one of the errors that pydantic found in a body
_ROUTING_ERRORS = {404: "not_found", 405: "method_not_allowed"}
# pydantic puts the branches of a union in an error's path, among the fields.
_UNION_BRANCH = re.compile(r"(constrained-)?str|\w+\[.*|function-.*|\w+Body|NamedTool|\[key\]")
_MAX_QUOTED_CHARACTERS = 64


async def handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error_response(error, path)
    if isinstance(error, HTTPException) and error.status_code in _ROUTING_ERRORS:
        refusal = ApiError(_ROUTING_ERRORS[error.status_code], f"{error.detail}: /docs lists the routes")
        response = error_response(refusal, path)
        response.headers.update(error.headers or {})
        return response
    faults = error.errors() if isinstance(error, RequestValidationError) else []
    refusal = _validation_error(faults)
    if asks_for_generation(request):
        service_of(request).record_refusal(refusal)
    return error_response(refusal, path)


def _validation_error(faults: Sequence[Fault]) -> ApiError:
    """Returns one error that names the field at fault."""
    if not faults:
        return ApiError("validation", "the body must be JSON, sent with `Content-Type: application/json`")
    # Each branch of a union has a fault of its own. The branch that got furthest is the one that was meant.
    fault = max(faults, key=_progress)
    field = ".".join(str(step)[:_MAX_QUOTED_CHARACTERS] for step in _field_path(fault)) or "body"
    reason = "no such parameter" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
    return ApiError("validation", f"`{field}`: {reason}", field)


def _progress(fault: Fault) -> tuple[int, list[int]]:
    """Returns how far into the body a fault lies: its depth, and then its place in each list."""
    path = _field_path(fault)
    return len(path), [step for step in path if isinstance(step, int)]


def _field_path(fault: Fault) -> list[str | int]:
    """Returns the keys and indices that lead from the body to a fault."""
    _, *steps = fault["loc"]
    return [step for step in steps if not _UNION_BRANCH.fullmatch(str(step))]

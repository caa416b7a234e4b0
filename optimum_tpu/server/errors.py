"""What can go wrong with a request, and how each protocol says so."""

from dataclasses import dataclass

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import ToolError
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.tokenizer import ChatTemplateError

_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models")


@dataclass(frozen=True)
class _Kind:
    status: int
    openai_type: str


# By TGI's name for each kind of error.
_KINDS = {
    "unauthorized": _Kind(401, "authentication_error"),
    "not_found": _Kind(404, "invalid_request_error"),
    "method_not_allowed": _Kind(405, "invalid_request_error"),
    "payload_too_large": _Kind(413, "invalid_request_error"),
    "validation": _Kind(422, "invalid_request_error"),
    "template_error": _Kind(422, "invalid_request_error"),
    "tool_error": _Kind(422, "invalid_request_error"),
    "generation": _Kind(424, "server_error"),
    "overloaded": _Kind(429, "rate_limit_error"),
    "incomplete_generation": _Kind(500, "server_error"),
    "healthcheck": _Kind(503, "server_error"),
}


class ApiError(Exception):
    """An error for the client. `parameter` names the part of its request that is at fault."""

    def __init__(self, kind: str, message: str, parameter: str | None = None) -> None:
        super().__init__(f"Input validation error: {message}" if kind == "validation" else message)
        self.kind = kind
        self.parameter = parameter
        self.status = _KINDS[kind].status

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Returns what the client is told of an error from the layers below."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ToolError):
            return cls("tool_error", str(error), error.parameter)
        if isinstance(error, ChatTemplateError):
            return cls("template_error", str(error))
        if isinstance(error, InvalidInputError):
            return cls("validation", str(error))
        return cls.during_generation(error)

    @classmethod
    def during_generation(cls, cause: Exception) -> "ApiError":
        return cls("generation", f"Request failed during generation: {cause}")

    def body(self, path: str) -> Json:
        """Returns the error in the shape of the protocol that `path` belongs to."""
        if path.startswith(_OPENAI_ROUTES):
            openai_type = _KINDS[self.kind].openai_type
            return {"error": {"message": str(self), "type": openai_type, "param": self.parameter, "code": self.kind}}
        return {"error": str(self), "error_type": self.kind}

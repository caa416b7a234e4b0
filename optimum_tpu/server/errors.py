"""What can go wrong with a request, and how each protocol says so."""

from typing import Any

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.tokenizer import ChatTemplateError

OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models")

# TGI's name for each kind of error, with its status and OpenAI's name.
_KINDS = {
    "unauthorized": (401, "authentication_error"),
    "not_found": (404, "invalid_request_error"),
    "method_not_allowed": (405, "invalid_request_error"),
    "payload_too_large": (413, "invalid_request_error"),
    "validation": (422, "invalid_request_error"),
    "template_error": (422, "invalid_request_error"),
    "tool_error": (422, "invalid_request_error"),
    "generation": (424, "server_error"),
    "overloaded": (429, "rate_limit_error"),
    "incomplete_generation": (500, "server_error"),
    "healthcheck": (503, "server_error"),
}


class ApiError(Exception):
    def __init__(self, kind: str, message: str, field: str | None = None) -> None:
        super().__init__(f"Input validation error: {message}" if kind == "validation" else message)
        self.kind, self.field = kind, field
        self.status, self._openai_type = _KINDS[kind]

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """For an error of the tokenizer's or the engine's."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InvalidInputError):
            return cls("template_error" if isinstance(error, ChatTemplateError) else "validation", str(error))
        return cls("generation", f"Request failed during generation: {error}")

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith(OPENAI_ROUTES):
            return {"error": {"message": str(self), "type": self._openai_type, "param": self.field, "code": self.kind}}
        return {"error": str(self), "error_type": self.kind}

"""What can go wrong with a request, and how each protocol says so."""

from dataclasses import dataclass

from optimum_tpu.errors import ContextLengthError, InvalidInputError
from optimum_tpu.text.chat.conversation import ToolError
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.tokenizer import ChatTemplateError

_OPENAI_ROUTES = "/v1/"
_ANTHROPIC_ROUTES = "/v1/messages"
# Their clients take any other status of a refusal for a failure that is worth another try.
_ROUTES_THAT_REFUSE_WITH_400 = ("/v1/responses", _ANTHROPIC_ROUTES)


@dataclass(frozen=True)
class _Kind:
    status: int
    openai_type: str
    anthropic_type: str


# By TGI's name for each kind of error.
_KINDS = {
    "unauthorized": _Kind(401, "authentication_error", "authentication_error"),
    "not_found": _Kind(404, "invalid_request_error", "not_found_error"),
    "method_not_allowed": _Kind(405, "invalid_request_error", "invalid_request_error"),
    "request_timeout": _Kind(408, "invalid_request_error", "timeout_error"),
    "payload_too_large": _Kind(413, "invalid_request_error", "request_too_large"),
    "validation": _Kind(422, "invalid_request_error", "invalid_request_error"),
    "template_error": _Kind(422, "invalid_request_error", "invalid_request_error"),
    "tool_error": _Kind(422, "invalid_request_error", "invalid_request_error"),
    "generation": _Kind(424, "server_error", "api_error"),
    "overloaded": _Kind(429, "rate_limit_error", "rate_limit_error"),
    "incomplete_generation": _Kind(500, "server_error", "api_error"),
    "healthcheck": _Kind(503, "server_error", "overloaded_error"),
}


class ApiError(Exception):
    """An error for the client. `parameter` names the part of its request that is at fault."""

    def __init__(self, kind: str, message: str, parameter: str | None = None) -> None:
        super().__init__(f"Input validation error: {message}" if kind == "validation" else message)
        self.kind = kind
        self.parameter = parameter

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Returns what the client is told of an error from the layers below."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextLengthError):
            return _PromptTooLong(str(error))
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

    def status(self, path: str) -> int:
        """Returns the HTTP status in the protocol that `path` belongs to."""
        status = _KINDS[self.kind].status
        return 400 if status == 422 and path.startswith(_ROUTES_THAT_REFUSE_WITH_400) else status

    def body(self, path: str) -> Json:
        """Returns the error in the shape of the protocol that `path` belongs to."""
        if path.startswith(_ANTHROPIC_ROUTES):
            return {"type": "error", "error": self.for_anthropic()}
        if path.startswith(_OPENAI_ROUTES):
            return {"error": self.for_openai()}
        return {"error": str(self), "error_type": self.kind}

    def for_openai(self) -> Json:
        return {"message": str(self), "type": _KINDS[self.kind].openai_type, "param": self.parameter, "code": self.kind}

    def for_anthropic(self) -> Json:
        return {"type": _KINDS[self.kind].anthropic_type, "message": str(self)}


class _PromptTooLong(ApiError):
    """The refusal after which an agent shortens its history. It knows it by the status, and a code or a wording."""

    def __init__(self, message: str) -> None:
        super().__init__("validation", message)
        self._wording = f"prompt is too long: {message}"  # Anthropic's, which LangChain looks for in OpenAI's too

    def status(self, path: str) -> int:
        return 400 if path.startswith(_OPENAI_ROUTES) else super().status(path)

    def for_openai(self) -> Json:
        return super().for_openai() | {"message": self._wording, "code": "context_length_exceeded"}

    def for_anthropic(self) -> Json:
        return super().for_anthropic() | {"message": self._wording}

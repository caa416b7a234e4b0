"""The bodies that clients send. A field that is not here is refused by name."""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    model_validator,
)

from optimum_tpu.engine.request import MAX_TOP_LOGPROBS
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.settings import MAX_MESSAGES, MAX_STOP_CHARACTERS, MAX_TOOLS


def _refused(reason: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if value:
            raise ValueError(f"not supported: {reason}")
        return value

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value or "{}") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("the string is not JSON") from None


Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Text = Annotated[str, Field(min_length=1)]
TokenIds = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]], Field(fail_fast=True), BeforeValidator(_listed)
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        """Clients send every unused field as null."""
        return {name: x for name, x in value.items() if x is not None} if isinstance(value, dict) else value


class Format(Body):
    """TGI's `grammar` and OpenAI's `response_format`. Clients mix the two spellings."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str | None = None
    json_schema: dict[str, Any] | None = None

    def source(self) -> dict[str, Any] | str | None:
        """A JSON schema, a regular expression, or None for free text."""
        given = self.value if self.json_schema is None else self.json_schema
        if given is None and self.type in ("text", "json_object"):
            return None if self.type == "text" else {"type": "object"}
        if self.type == "regex" and isinstance(given, str):
            return given
        if self.type.startswith("json"):
            try:
                schema = _parsed(given)
            except ValueError:
                schema = None
            if self.type == "json_schema" and isinstance(schema, dict):
                schema = schema.get("schema")
            if isinstance(schema, dict):
                return schema
        needs = {"text": "no `value`", "regex": "a string as `value`", "json_schema": "an object with a `schema`"}
        raise InvalidInputError(f"a grammar of type {self.type} takes {needs.get(self.type, 'a schema as `value`')}")


class Parameters(Body):
    do_sample: bool = False
    temperature: float | None = None
    top_k: Count = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: Penalty = 0.0
    seed: Seed | None = None
    best_of: Positive = 1
    max_new_tokens: Positive | None = None
    truncate: Positive | None = None
    stop: Stops = []
    grammar: Format | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopLogprobs = 0
    watermark: Annotated[bool, _refused("no watermark is applied")] = False
    adapter_id: Annotated[str, _refused("serve the adapter itself as --model-id")] = ""


class GenerateBody(Body):
    inputs: Text
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool = False
    model: str | None = None
    options: dict[str, Any] | None = Field(None, description="For the hosted Inference API's cache, and unused")


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, _refused("events are not padded")] = False


class OpenAIBody(Body):
    model: str | None = Field(None, description="Any name will do")
    n: Positive = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stops = []
    seed: Seed | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    min_tokens: Count = 0
    response_format: Format | None = None
    user: str | None = None


class CompletionBody(OpenAIBody):
    prompt: Text | TokenIds | Annotated[list[Text | TokenIds], Field(min_length=1, fail_fast=True)]
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Positive = 1
    suffix: Annotated[str, _refused("write the model's fill-in tokens in the prompt")] = ""


class Part(Body):
    model_config = ConfigDict(extra="ignore")
    type: str
    text: str

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") != "text":
            raise ValueError(f"only parts of type text are supported, not {str(value.get('type'))[:40]}")
        return value


class CalledFunction(Body):
    model_config = ConfigDict(extra="ignore")
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed)] = {}


class ToolCall(Body):
    model_config = ConfigDict(extra="ignore")
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    model_config = ConfigDict(extra="ignore")  # clients send a reply back with fields of their own
    role: str
    content: str | Annotated[list[Part], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = Field(
        {"type": "object", "properties": {}, "additionalProperties": False},
        validation_alias=AliasChoices("parameters", "arguments"),  # the second is TGI's
    )
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(OpenAIBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: str | NamedTool = Field("auto", description="auto, none, required, or a function or its name")
    tool_prompt: str | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    store: Annotated[bool, _refused("no reply is kept")] = False
    # These label a request for OpenAI's own accounts, and change no reply.
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


def _kind(body: Any) -> str:
    keys = body if isinstance(body, dict) else {}
    return "ChatBody" if "messages" in keys else "CompletionBody" if "prompt" in keys else "GenerateBody"


AnyBody = Annotated[
    Annotated[GenerateBody, Tag("GenerateBody")]
    | Annotated[ChatBody, Tag("ChatBody")]
    | Annotated[CompletionBody, Tag("CompletionBody")],
    Discriminator(_kind),
]


class VertexBody(Body):
    instances: Annotated[list[AnyBody], Field(min_length=1, fail_fast=True)]

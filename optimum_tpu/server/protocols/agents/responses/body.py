"""The body of a request to `/v1/responses`, and the conversation that it stands for."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from optimum_tpu.server.protocols.agents.fields import by_type, check_part_count
from optimum_tpu.server.protocols.agents.history import join_turns
from optimum_tpu.server.protocols.agents.responses.items import Item
from optimum_tpu.server.protocols.agents.responses.tools import AnyTool, OfferedTool, offered_tools
from optimum_tpu.server.protocols.base import Body, ModelName, Positive, refused_if_set
from optimum_tpu.server.settings import MAX_TOOLS
from optimum_tpu.text.chat.conversation import Conversation, Effort, Message, ToolChoice
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import Json, closed

_MAX_METADATA = 16  # OpenAI's limit
_MAX_INCLUDES = 8
_NeedsState = Annotated[Any, refused_if_set("the server keeps nothing, so send the whole history in `input`")]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    json_schema: Json = Field(alias="schema")
    strict: bool = False  # allows only the declared keys. The reply fits the schema either way.


class TextOptions(Body):
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat | SchemaFormat)] = PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint that no chat template takes


class Reasoning(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # the thinking comes in full instead
    context: Literal["auto", "current_turn", "all_turns"] | None = None  # the chat template decides what it keeps


class StreamOptions(Body):
    include_obfuscation: Annotated[bool, refused_if_set("events are not padded")] = False


class ToolMode(Body):
    type: ToolChoice


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: str


def _mode_as_object(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


def _text_as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _check_tool_count(tools: Any) -> Any:
    """Refuses too many tools before any is read. Those in a namespace count one by one."""
    if isinstance(tools, list) and len(tools) <= MAX_TOOLS:
        groups = [tool.get("tools") if isinstance(tool, dict) else None for tool in tools]
        if sum(len(group) if isinstance(group, list) else 1 for group in groups) > MAX_TOOLS:
            raise ValueError(f"can have at most {MAX_TOOLS} tools, with those in namespaces")
    return tools


def _check_metadata_count(metadata: Any) -> Any:
    """Refuses too many keys before any is read: pydantic would report a fault for each."""
    if isinstance(metadata, dict) and len(metadata) > _MAX_METADATA:
        raise ValueError(f"can have at most {_MAX_METADATA} keys")
    return metadata


class ResponsesBody(Body):
    model: ModelName = None
    instructions: str | None = None
    input: Annotated[
        list[Annotated[Item, by_type(Item, default="message")]],
        Field(fail_fast=True),
        BeforeValidator(check_part_count),
        BeforeValidator(_text_as_items),
    ] = Field(default_factory=list)
    tools: Annotated[
        list[Annotated[AnyTool, by_type(AnyTool)]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
        BeforeValidator(_check_tool_count),
    ] = Field(default_factory=list)
    tool_choice: Annotated[ToolMode | NamedTool, by_type(ToolMode | NamedTool), BeforeValidator(_mode_as_object)] = (
        ToolMode(type="auto")
    )
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Positive | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    metadata: Annotated[dict[str, str], BeforeValidator(_check_metadata_count)] = Field(default_factory=dict)
    store: bool = Field(False, description="Nothing is stored, and the reply says so")
    # Stateless clients ask for this to get the reasoning back into the next turn. It comes as plain `content`.
    include: Annotated[
        list[Literal["reasoning.encrypted_content"]], Field(max_length=_MAX_INCLUDES, fail_fast=True)
    ] = Field(default_factory=list)
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Annotated[int, refused_if_set("/v1/chat/completions gives logprobs")] = 0
    previous_response_id: _NeedsState = None
    conversation: _NeedsState = None
    prompt: _NeedsState = None
    background: Annotated[bool, refused_if_set("no reply is kept")] = False
    # These label a request for OpenAI's own accounts and caches, and change no reply.
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    client_metadata: Json | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None

    @cached_property
    def offered_tools(self) -> dict[str, OfferedTool]:
        return offered_tools(self.tools)

    def to_conversation(self) -> Conversation:
        fragments = [Message("system", self.instructions)] if self.instructions else []
        fragments += [item.to_message() for item in self.input]
        choice = self.tool_choice
        return Conversation(
            messages=join_turns(fragments),
            tools=[tool.function for tool in self.offered_tools.values()],
            tool_choice=choice.type if isinstance(choice, ToolMode) else "required",
            required_tool=None if isinstance(choice, ToolMode) else choice.name,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )

    def parameters(self) -> GenerationParameters:
        return GenerationParameters(
            max_new_tokens=self.max_output_tokens, temperature=self.temperature, top_p=self.top_p
        )

    def response_format(self) -> Json | None:
        text_format = self.text.format
        if isinstance(text_format, SchemaFormat):
            return closed(text_format.json_schema) if text_format.strict else text_format.json_schema
        return {"type": "object"} if text_format.type == "json_object" else None

    def echo(self) -> Json:
        """Returns the settings that a response repeats."""
        names = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "metadata"}
        names |= {"max_output_tokens", "temperature", "top_p", "truncation", "previous_response_id"}
        settings = self.model_dump(include=names, by_alias=True)
        if isinstance(self.tool_choice, ToolMode):
            settings["tool_choice"] = self.tool_choice.type
        return settings | {"store": False, "background": False}

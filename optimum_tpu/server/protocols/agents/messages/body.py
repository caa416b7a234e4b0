"""The body of a request to `/v1/messages`, and the conversation that it stands for."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from optimum_tpu.server.protocols.agents.fields import Texts, by_type, check_part_count
from optimum_tpu.server.protocols.agents.history import join_turns
from optimum_tpu.server.protocols.agents.messages.content import InputMessage
from optimum_tpu.server.protocols.base import Body, ModelName, Positive, Stops, ToolName, TopK, refused_if_set
from optimum_tpu.server.settings import MAX_MESSAGES, MAX_TOOLS
from optimum_tpu.text.chat.conversation import Conversation, Message, Tool, ToolChoice, paragraphs
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import Json, check_depth

# Claude Code heads its system prompt with this line for Anthropic's accounts, and changes it with every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_MAX_EXAMPLES = 64
_MAX_EDITS = 8


class ClientTool(Body):
    type: Literal["custom"]
    name: ToolName
    description: str = ""
    input_schema: Json
    input_examples: Annotated[list[Json], Field(max_length=_MAX_EXAMPLES, fail_fast=True)] = Field(default_factory=list)
    strict: bool = False
    # Every tool is shown, every prefix is cached, and every call is streamed as it comes.
    defer_loading: bool = False
    cache_control: Json | None = None
    eager_input_streaming: bool = False

    def to_tool(self) -> Tool:
        check_depth(self.input_examples)
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return Tool(self.name, paragraphs([self.description, *examples]), self.input_schema, self.strict)


class ToolUse(Body):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> "ToolUse":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type `tool` takes a `name`, and no other type does")
        return self


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Positive | None = None  # a hint: only `max_tokens` ends the thinking
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class ContextEdit(Body):
    """The one edit that leaves the history as it is."""

    type: Literal["clear_thinking_20251015"]
    keep: Any

    @model_validator(mode="after")
    def _check_keeps_all(self) -> "ContextEdit":
        if self.keep not in ("all", {"type": "all"}):
            raise ValueError('not supported: the server edits no history, so `keep` must be "all"')
        return self


class ContextManagement(Body):
    edits: Annotated[
        list[Annotated[ContextEdit, by_type(ContextEdit)]], Field(max_length=_MAX_EDITS, fail_fast=True)
    ] = Field(default_factory=list)


class CountTokensBody(Body):
    """The fields that make the prompt, which are all that `/v1/messages/count_tokens` takes."""

    model: ModelName = None
    system: Annotated[Texts, BeforeValidator(check_part_count)] = Field(default_factory=list)
    messages: Annotated[
        list[InputMessage],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(check_part_count),
    ]
    tools: Annotated[
        list[Annotated[ClientTool, by_type(ClientTool, default="custom")]], Field(max_length=MAX_TOOLS, fail_fast=True)
    ] = Field(default_factory=list)
    tool_choice: ToolUse = ToolUse()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement | None = None
    mcp_servers: Annotated[Any, refused_if_set("the server runs no tools")] = None
    cache_control: Json | None = None  # every prefix is cached

    def to_conversation(self) -> Conversation:
        system = paragraphs(_BILLING_LINE.sub("", part.text) for part in self.system)
        fragments = [Message("system", system)] if system else []
        fragments += [fragment for message in self.messages for fragment in message.fragments()]
        messages = join_turns(fragments)
        return Conversation(
            messages=messages,
            tools=[tool.to_tool() for tool in self.tools],
            tool_choice=_TOOL_CHOICES[self.tool_choice.type],
            required_tool=self.tool_choice.name,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._reasoning_effort(),
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        )

    def _reasoning_effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or "medium"


class MessagesBody(CountTokensBody):
    max_tokens: Positive
    stream: bool = False
    stop_sequences: Stops = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    top_k: TopK | None = None
    # These label a request for Anthropic's own accounts, and change no reply.
    metadata: Json | None = None
    service_tier: str | None = None
    speed: str | None = None
    diagnostics: Json | None = None

    def parameters(self) -> GenerationParameters:
        return GenerationParameters(
            max_new_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
        )

    def response_format(self) -> Json | None:
        return self.output_config.format.json_schema if self.output_config.format else None

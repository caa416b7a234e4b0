"""The body of OpenAI's `/v1/chat/completions`, and the conversation that it spells."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from optimum_tpu.server.protocols.base import Body, Positive, ToolName, TopLogprobs, refused_if_set
from optimum_tpu.server.protocols.chat_messages import ChatMessages
from optimum_tpu.server.protocols.openai import OpenAIBody
from optimum_tpu.server.settings import MAX_TOOLS
from optimum_tpu.text.chat.conversation import Conversation, Effort, Tool, ToolChoice
from optimum_tpu.text.schemas import NO_ARGUMENTS, Json


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: Json = Field(
        NO_ARGUMENTS,
        validation_alias=AliasChoices("parameters", "arguments"),  # the second is TGI's
    )
    strict: bool = False
    cache_control: Json | None = None


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Json | None = None

    def to_tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, function.strict)


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(OpenAIBody):
    messages: ChatMessages
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: str | NamedTool = Field("auto", description="auto, none, required, or a function or its name")
    tool_prompt: str | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    continue_final_message: bool = True
    add_generation_prompt: bool = True
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = Field(default_factory=list)
    store: Annotated[bool, refused_if_set("no reply is kept")] = False
    # These are labels and hints for a hosted service, and change no reply.
    metadata: Json | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None
    cache_control: Json | None = None
    safety_identifier: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    def to_conversation(self) -> Conversation:
        tool_choice, required_tool = self._tool_choice()
        messages = [message.to_message() for message in self.messages]
        can_continue = messages[-1].role == "assistant" and not messages[-1].tool_calls
        continues = can_continue and self.continue_final_message
        return Conversation(
            messages=messages,
            tools=[tool.to_tool() for tool in self.tools],
            tool_choice=tool_choice,
            required_tool=required_tool,
            tool_prompt=self.tool_prompt,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            template_variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=continues,
        )

    def _tool_choice(self) -> tuple[ToolChoice, str | None]:
        """Returns whether the model may or must call, and the function's name if the request gives one."""
        match self.tool_choice:
            case "auto" | "none" | "required":
                return self.tool_choice, None
            case NamedTool(function=function):
                return "required", function.name
            case name:  # TGI's spelling
                return "required", name

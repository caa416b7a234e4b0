"""The messages of OpenAI's chat completions, in the spellings that clients use."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from optimum_tpu.server.protocols.base import Body, refused_if_set
from optimum_tpu.server.settings import MAX_MESSAGES
from optimum_tpu.text.chat.conversation import Message, ToolCall
from optimum_tpu.text.schemas import Json

MAX_PARTS_AND_CALLS = 8192  # in all of a request's messages
MAX_MESSAGE_FIELDS = 64
_CONTENT_PARTS = ("text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
Media = Annotated[Any, refused_if_set("a message holds only text")]


class ContentPart(Body):
    model_config = ConfigDict(extra="ignore")  # the rest labels the text, as `cache_control` and `signature` do
    type: str
    text: str = Field(validation_alias=AliasChoices(*_CONTENT_PARTS, *_REASONING_PARTS))

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") not in (*_CONTENT_PARTS, *_REASONING_PARTS):
            raise ValueError(f"only parts that hold text are supported, not {value.get('type')!s:.40}")
        return value


class CalledFunction(Body):
    name: str
    arguments: Json | str = ""  # a string may be cut off, if the reply that it came from was
    parsed_arguments: Any = Field(None, description="The same again, as OpenAI's SDK adds it")

    def to_call(self, id: str | None = None) -> ToolCall:
        return ToolCall(id, self.name, self.arguments or {})


class ChatToolCall(Body):
    model_config = ConfigDict(extra="ignore")  # the rest labels the call, as a stream's `index` does
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")  # the chat template gets the other fields, as some read their own
    role: str
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = ""
    refusal: str = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's spelling
    thinking: str = ""  # Ollama's
    tool_calls: Annotated[list[ChatToolCall], Field(fail_fast=True)] = Field(default_factory=list)
    function_call: CalledFunction | None = None  # OpenAI's older spelling, whose result has the role `function`
    tool_call_id: str | None = None
    audio: Media = None
    images: Media = None
    # These say nothing that the content does not.
    annotations: Any = None
    cache_control: Any = None
    parsed: Any = None

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > MAX_MESSAGE_FIELDS:
            raise ValueError(f"a message can have at most {MAX_MESSAGE_FIELDS} fields, not {len(value)}")
        return value

    def to_message(self) -> Message:
        content = self.content if isinstance(self.content, str) else self._text_of_parts(_CONTENT_PARTS)
        thoughts = (self.reasoning_content, self.reasoning, self.thinking, self._text_of_parts(_REASONING_PARTS))
        calls = [call.function.to_call(call.id) for call in self.tool_calls]
        if self.function_call:
            calls.append(self.function_call.to_call())
        return Message(
            role="tool" if self.role == "function" else self.role,
            content=_as_lines(dict.fromkeys((content, self.refusal))),
            name=self.name,
            reasoning_content=_as_lines(dict.fromkeys(thoughts)) or None,  # clients send one text in several spellings
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            other_fields=self.model_extra or {},
        )

    def _text_of_parts(self, types: tuple[str, ...]) -> str:
        """Returns the parts of these types with nothing between them, as chat templates write parts."""
        parts = [] if isinstance(self.content, str) else self.content
        return "".join(part.text for part in parts if part.type in types)


def _as_lines(texts: Iterable[str]) -> str:
    """Joins texts so that the last word of one does not run into the first of the next."""
    return "\n".join(text for text in texts if text)


def _few_parts_and_calls(messages: Any) -> Any:
    """Refuses more parts and calls than can be validated quickly, before any of them is."""
    if isinstance(messages, list):
        objects = [message for message in messages[:MAX_MESSAGES] if isinstance(message, dict)]
        fields = [message.get(name) for message in objects for name in ("content", "tool_calls")]
        count = sum(len(field) for field in fields if isinstance(field, list))
        if count > MAX_PARTS_AND_CALLS:
            raise ValueError(f"`content` parts and `tool_calls` can number at most {MAX_PARTS_AND_CALLS}, not {count}")
    return messages


ChatMessages = Annotated[
    list[ChatMessage],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_few_parts_and_calls),
]

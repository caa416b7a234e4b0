"""A conversation, in the one form that every protocol, a batch row and the terminal are translated into."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.schemas import Json

ToolChoice = Literal["auto", "none", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
INSTRUCTING_ROLES = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # templates read one or another
CALL_ID_LENGTH = 9  # Mistral's templates take back no id but nine letters and digits
_ROLE = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_MAX_QUOTED_CHARACTERS = 128


class ToolError(InvalidInputError):
    """The tools cannot be used as asked. `parameter` names the part of the request to change."""

    def __init__(self, message: str, parameter: str) -> None:
        super().__init__(message)
        self.parameter = parameter


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: Json  # the JSON schema of its arguments
    strict: bool = False  # even a call that the model chooses to make is held to the schema

    def for_template(self) -> Json:
        """Returns the tool in transformers' form."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    id: str | None
    name: str
    arguments: Json | str  # a string is the JSON that a client sent back, which may be cut off

    @property
    def arguments_as_text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)

    def for_template(self) -> Json:
        """Returns the call in transformers' form, which needs an object even for arguments that are none."""
        arguments: Any = self.arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                parsed = json.loads(arguments or "{}")
                json.dumps(parsed, ensure_ascii=False).encode()  # JSON can spell half of a character
                arguments = parsed
        if not isinstance(arguments, dict):
            arguments = {"invalid_json": self.arguments}
        return {"id": self.id or "", "type": "function", "function": {"name": self.name, "arguments": arguments}}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # in a tool's result
    other_fields: Mapping[str, Any] = field(default_factory=dict)  # the chat template gets them as they are

    def __post_init__(self) -> None:
        if not _ROLE.fullmatch(self.role):  # a template writes it among its own marks
            quoted = repr(self.role[:_MAX_QUOTED_CHARACTERS])
            raise InvalidInputError(f"a message's `role` must be a plain word such as `user`, not {quoted}")

    def for_template(self) -> Json:
        """Returns the message in transformers' form. Templates test whether a field is there, so none is empty."""
        optional = {
            "name": self.name,
            **dict.fromkeys(REASONING_FIELDS[:2], self.reasoning_content),
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        present = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": self.content, **present, **self.other_fields}


def paragraphs(texts: Iterable[str | None]) -> str:
    """Returns the texts as one, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


def joined(messages: Sequence[Message]) -> Message:
    """Returns the first message, with the content, the thinking and the calls of them all."""
    return replace(
        messages[0],
        content=paragraphs(message.content for message in messages),
        reasoning_content=paragraphs(message.reasoning_content for message in messages) or None,
        tool_calls=[call for message in messages for call in message.tool_calls],
    )


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    required_tool: str | None = None  # where a call is required, the one function that it may call
    tool_prompt: str | None = None  # goes after the last message, if there are tools
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True  # the prompt ends by opening the assistant's turn
    continue_final_message: bool = False  # or, if the last message is the assistant's, in the middle of that

    def __post_init__(self) -> None:
        if self.must_call and not self.callable_tools:
            choice = self.tool_choice if self.required_tool is None else self.required_tool
            quoted = repr(choice[:_MAX_QUOTED_CHARACTERS])
            raise ToolError(f"`tool_choice` is {quoted}, but `tools` has no such function", "tool_choice")

    @classmethod
    def from_user(cls, text: str) -> "Conversation":
        """Returns the conversation that is one message of the user's."""
        return cls([Message("user", text)])

    @property
    def continued(self) -> str | None:
        """The text of the assistant's that the reply goes on from, if there is any."""
        last = self.messages[-1]
        return last.content if self.continue_final_message and last.role == "assistant" and last.content else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required"

    @property
    def offered_tools(self) -> Sequence[Tool]:
        """The tools that the model is shown."""
        return () if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> Sequence[Tool]:
        """The tools that the reply may call."""
        return [tool for tool in self.offered_tools if self.required_tool in (None, tool.name)]

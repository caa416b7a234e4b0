"""The items in the `input` of a request to `/v1/responses`."""

from typing import Literal

from pydantic import Field

from optimum_tpu.server.protocols.agents.fields import Part, Texts, text_of
from optimum_tpu.server.protocols.agents.responses.tools import FREE_TEXT, function_name
from optimum_tpu.text.chat.conversation import Message, ToolCall


class MessageItem(Part):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Texts

    def to_message(self) -> Message:
        return Message(self.role, text_of(self.content))


class ReasoningItem(Part):
    """An earlier turn's reasoning. If another server encrypted it, its summary stands for it."""

    type: Literal["reasoning"]
    content: Texts = Field(default_factory=list)
    summary: Texts = Field(default_factory=list)

    def to_message(self) -> Message:
        return Message("assistant", "", reasoning_content=text_of(self.content) or text_of(self.summary))


class FunctionCallItem(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def to_message(self) -> Message:
        call = ToolCall(self.call_id, function_name(self.name, self.namespace), self.arguments)
        return Message("assistant", "", tool_calls=[call])


class CustomCallItem(Part):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def to_message(self) -> Message:
        call = ToolCall(self.call_id, function_name(self.name, self.namespace), {FREE_TEXT: self.input})
        return Message("assistant", "", tool_calls=[call])


class ResultItem(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Texts

    def to_message(self) -> Message:
        return Message("tool", text_of(self.output), tool_call_id=self.call_id)


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | ResultItem

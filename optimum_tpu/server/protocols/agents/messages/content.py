"""The messages of a request to `/v1/messages`, and their blocks."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from optimum_tpu.server.protocols.agents.fields import Part, Texts, by_type, text_as_list, text_of
from optimum_tpu.server.protocols.base import Body
from optimum_tpu.text.chat.conversation import Message, ToolCall
from optimum_tpu.text.schemas import Json

# Begins each signature. Thinking that the client did not want shown follows it, and so comes back with the next turn.
SIGNATURE = "optimum-tpu:"


class TextBlock(Part):
    type: Literal["text"]
    text: str

    def to_message(self, role: str) -> Message:
        return Message(role, self.text)


class ThinkingBlock(Part):
    """An earlier turn's thinking. If another server encrypted it, it counts as none."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    def to_message(self, role: str) -> Message:
        omitted = self.signature.removeprefix(SIGNATURE) if self.signature.startswith(SIGNATURE) else ""
        return Message(role, "", reasoning_content=self.thinking or omitted)


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def to_message(self, role: str) -> Message:
        return Message(role, "", tool_calls=[ToolCall(self.id, self.name, self.input)])


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = Field(default_factory=list)
    is_error: bool = False

    def to_message(self, role: str) -> Message:
        text = text_of(self.content)
        return Message("tool", f"Error: {text}" if self.is_error else text, tool_call_id=self.tool_use_id)


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_BLOCKS_OF_ROLE = {
    "system": (TextBlock,),
    "user": (TextBlock, ToolResultBlock),
    "assistant": (TextBlock, ThinkingBlock, ToolUseBlock),
}


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[ContentBlock, by_type(ContentBlock)]], Field(fail_fast=True), BeforeValidator(text_as_list)
    ]

    @model_validator(mode="after")
    def _check_blocks_fit_role(self) -> "InputMessage":
        for block in self.content:
            if not isinstance(block, _BLOCKS_OF_ROLE[self.role]):
                raise ValueError(f"the role {self.role} can have no block of type {block.type}")
        return self

    def fragments(self) -> list[Message]:
        """Returns a message for each block, or an empty one if there is none."""
        return [block.to_message(self.role) for block in self.content] or [Message(self.role, "")]

"""Spells a reply's deltas as the assistant's message in OpenAI's chats."""

from collections.abc import Sequence

from optimum_tpu.text.chat.deltas import CallEnd, CallStart, Delta, TextDelta
from optimum_tpu.text.schemas import Json

_TEXT_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


def whole_message(deltas: Sequence[Delta]) -> Json:
    """Returns the message of a whole reply, which leaves out a broken call."""
    calls = [call_entry(delta, delta.arguments) for delta in deltas if isinstance(delta, CallEnd)]
    message = {"role": "assistant", "content": None if calls else "", **text_fields(deltas)}
    if calls:
        message["tool_calls"] = calls
    return message


def text_fields(deltas: Sequence[Delta]) -> Json:
    """Returns the content and the reasoning that the deltas add to a message."""
    texts: dict[str, list[str]] = {}
    for delta in deltas:
        if isinstance(delta, TextDelta):
            texts.setdefault(_TEXT_FIELDS[delta.kind], []).append(delta.text)
    return {name: "".join(parts) for name, parts in texts.items()}


def call_entry(call: CallStart | CallEnd, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

"""Reads a row's conversation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optimum_tpu.batch.values import is_list_of_objects, quoted
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import INSTRUCTING_ROLES, Conversation, Message, ToolCall


def read_conversation(messages: list[Mapping[str, Any]]) -> Conversation:
    return Conversation([_message(message) for message in messages])


def with_system(conversation: Conversation, own: Any, default: str | None) -> Conversation:
    """Returns the conversation under the row's `own` system prompt, or under the job's if it has none at all."""
    if not isinstance(own, str | None):
        raise InvalidInputError(f"`system` must be text, not {quoted(own)}")
    first = conversation.messages[0]
    if first.role in INSTRUCTING_ROLES:
        if own not in (None, first.content):
            raise InvalidInputError("there is both a `system` and another system message in `messages`: keep one")
        return conversation
    system = own or default
    if not system:
        return conversation
    return replace(conversation, messages=[Message("system", system), *conversation.messages])


def _message(message: Mapping[str, Any]) -> Message:
    fields = {name: value for name, value in message.items() if value is not None}
    role = fields.pop("role", None)
    # Most templates would write a misspelt role into the prompt without a word.
    if not (isinstance(role, str) and role.isascii() and role.isidentifier() and role.islower()):
        raise InvalidInputError(f"a message's `role` must be a lower-case word such as `user`, not {quoted(role)}")
    calls = fields.pop("tool_calls", None) or []
    if not is_list_of_objects(calls):
        raise InvalidInputError(f"a message's `tool_calls` must be a list of calls, not {quoted(calls)}")
    content = fields.pop("content", "" if calls else None)
    if is_list_of_objects(content) and all(isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidInputError(f"a message's `content` must be text, or a list of text parts, not {quoted(content)}")
    call_id = fields.pop("tool_call_id") if isinstance(fields.get("tool_call_id"), str) else None
    return Message(role, content, tool_calls=tuple(map(_call, calls)), tool_call_id=call_id, other_fields=fields)


def _call(call: Mapping[str, Any]) -> ToolCall:
    function = call.get("function")
    if isinstance(function, Mapping):
        name = function.get("name")
        arguments = function.get("arguments") or {}
        if isinstance(name, str) and isinstance(arguments, str | dict):
            return ToolCall(str(call["id"]) if call.get("id") else None, name, arguments)
    raise InvalidInputError(f"each of `tool_calls` must have a `function` with a `name`, not {quoted(call)}")

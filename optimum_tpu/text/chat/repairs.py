"""Ways to say the same with other messages, for a template that would lose or reject a part of a conversation.

Each comes with the conversations that show whether a template needs it.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby, takewhile

from optimum_tpu.text.chat.conversation import CALL_ID_LENGTH, INSTRUCTING_ROLES, Message, ToolCall, joined

Messages = Sequence[Message]


@dataclass(frozen=True, eq=False)
class Repair:
    apply: Callable[[Messages], Iterator[Message]]
    trials: Sequence[Messages]


def _system_as_user(messages: Messages, kept: int = 0) -> Iterator[Message]:
    for index, message in enumerate(messages):
        yield replace(message, role="user") if message.role in INSTRUCTING_ROLES and index >= kept else message


def _later_system_as_user(messages: Messages) -> Iterator[Message]:
    """Leaves later instructions in their place. At the top, each new one would defeat the prefix cache."""
    return _system_as_user(messages, kept=len(_opening_instructions(messages)))


def _one_system(messages: Messages) -> Iterator[Message]:
    opening = _opening_instructions(messages)
    if opening:
        yield joined(opening)
    yield from messages[len(opening) :]


def _opening_instructions(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message.role in INSTRUCTING_ROLES, messages))


def _alternating(messages: Messages) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message.role):
        neighbours = list(run)
        yield from neighbours if role == "tool" else [joined(neighbours)]


def _names_in_content(messages: Messages) -> Iterator[Message]:
    """Says which of several users speaks. The name of an assistant or a tool only labels what it says."""
    for message in messages:
        is_named = message.role == "user" and message.name
        yield replace(message, content=f"{message.name}: {message.content}", name=None) if is_named else message


def _calls_as_text(messages: Messages, tagged: bool) -> Iterator[Message]:
    """Writes calls as JSON in the assistant's content, and results as the user's."""
    for message in messages:
        if message.role == "tool":
            yield Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
        elif message.tool_calls:
            calls = [
                f'{{"name": {json.dumps(x.name)}, "arguments": {x.arguments_as_text}}}' for x in message.tool_calls
            ]
            lines = [f"<tool_call>\n{call}\n</tool_call>" if tagged else call for call in calls]
            yield replace(message, content="\n".join(filter(None, [message.content, *lines])), tool_calls=())
        else:
            yield message


def _one_call_a_turn(messages: Messages) -> Iterator[Message]:
    """Puts each call after the result of the one before."""
    waiting: list[ToolCall] = []
    results: list[Message] = []

    def turns() -> Iterator[Message]:
        for index, call in enumerate(waiting):
            if index:
                yield Message("assistant", "", tool_calls=[call])
            if own := [result for result in results if result.tool_call_id == call.id] or results:
                results.remove(own[0])
                yield own[0]
        yield from results
        waiting.clear()
        results.clear()

    for message in messages:
        if message.role == "tool":
            results.append(message)
        else:
            yield from turns()
            waiting += message.tool_calls
            yield replace(message, tool_calls=message.tool_calls[:1])
    yield from turns()


def _content_apart_from_calls(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.content and message.tool_calls:
            yield replace(message, tool_calls=(), reasoning_content=None)
            yield replace(message, content="")
        else:
            yield message


def _with_ids(messages: Messages, new_id: Callable[[ToolCall, int], str]) -> Iterator[Message]:
    numbers = count()
    ids: dict[str | None, str] = {}
    for message in messages:
        calls = [replace(call, id=new_id(call, next(numbers))) for call in message.tool_calls]
        ids.update((old.id, str(new.id)) for old, new in zip(message.tool_calls, calls))
        yield replace(message, tool_calls=calls, tool_call_id=ids.get(message.tool_call_id, message.tool_call_id))


def _short_id(call: ToolCall, number: int) -> str:
    return hashlib.sha256(ascii(call.id).encode()).hexdigest()[:CALL_ID_LENGTH]


def _id_with_name(call: ToolCall, number: int) -> str:
    """Returns the id for a template that writes no more of a call's function than that, as Kimi's do."""
    return f"functions.{call.name}:{number}"


def _call(id: str) -> ToolCall:
    return ToolCall(id, "trial_function", {"x": "y"})


def _result(id: str) -> Message:
    return Message("tool", "Result.", tool_call_id=id)


_USER = Message("user", "Question.")
_ANSWER = Message("assistant", "Answer.")
_SYSTEM = Message("system", "Rules.")
_DEVELOPER = Message("developer", "Rules.")
_CALL = Message("assistant", "", tool_calls=[_call("trialid01")])
_TWO_CALLS = Message("assistant", "", tool_calls=[_call("trialid01"), _call("trialid02")])
_LONG_ID = "a_trial_id_of_another_length"

PLAIN_TRIAL = [_USER, _ANSWER, _USER]
CALL_TRIAL = [_USER, _CALL, _result("trialid01")]
ONE_CALL_A_TURN = Repair(_one_call_a_turn, [[_USER, _TWO_CALLS, _result("trialid01"), _result("trialid02")]])
CALLS_AS_BARE_TEXT = Repair(partial(_calls_as_text, tagged=False), [CALL_TRIAL])
CALLS_AS_TAGGED_TEXT = Repair(partial(_calls_as_text, tagged=True), [CALL_TRIAL])


def repairs(calls_as_text: Repair) -> list[Repair]:
    """Lists them all. Each may leave work for those before it, so they are applied from last to first."""
    with_long_id = [_USER, replace(_CALL, tool_calls=[_call(_LONG_ID)]), _result(_LONG_ID)]
    spoken_call = [replace(_CALL, content="Wait.", reasoning_content="Hm."), _result("trialid01")]
    instructions = (_SYSTEM, _DEVELOPER)
    return [
        Repair(_alternating, [[_USER, _USER, _ANSWER, _ANSWER, _USER]]),
        Repair(partial(_with_ids, new_id=_id_with_name), [CALL_TRIAL]),
        calls_as_text,
        Repair(partial(_with_ids, new_id=_short_id), [with_long_id]),
        ONE_CALL_A_TURN,
        Repair(_content_apart_from_calls, [[_USER, *spoken_call, *spoken_call, _ANSWER, _USER]]),
        Repair(_system_as_user, [[first, _USER] for first in instructions]),
        Repair(_one_system, [[_SYSTEM, second, _USER] for second in instructions]),
        Repair(_later_system_as_user, [[_USER, _ANSWER, later, _USER] for later in instructions]),
        Repair(_names_in_content, [[replace(_USER, name="Ada")]]),
    ]

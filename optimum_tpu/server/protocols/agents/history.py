"""Puts a history that came in fragments into the turns that a chat template expects."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.settings import MAX_MESSAGES
from optimum_tpu.text.chat.conversation import Message, joined


@dataclass
class _Turn:
    """What one role says in a row, and the results of the calls among that."""

    role: str
    fragments: list[Message] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def join_turns(fragments: Iterable[Message]) -> list[Message]:
    """Returns a message for each run of one role's fragments. A tool's result goes right behind the one that called.

    Nothing else moves, so a longer history begins as the shorter one did, and finds it in the prefix cache.
    """
    turns: list[_Turn] = []
    callers: dict[str | None, _Turn] = {}  # by the id of the call
    for fragment in fragments:
        if fragment.role == "tool":
            if fragment.tool_call_id not in callers:
                raise InvalidInputError(f"the result for `{fragment.tool_call_id!s:.64}` follows no call with that id")
            callers[fragment.tool_call_id].results.append(fragment)
            continue
        if not turns or turns[-1].role != fragment.role or turns[-1].results:
            turns.append(_Turn(fragment.role))
        turns[-1].fragments.append(fragment)
        for call in fragment.tool_calls:
            callers[call.id] = turns[-1]

    messages = [message for turn in turns for message in (joined(turn.fragments), *turn.results)]
    if not 1 <= len(messages) <= MAX_MESSAGES:
        raise InvalidInputError(f"a conversation must have 1 to {MAX_MESSAGES} messages, not {len(messages)}")
    return messages

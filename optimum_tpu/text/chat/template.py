"""A chat template, made to write all of a conversation.

A template is free to skip what it does not expect. To see what it skips, it is given a conversation of the same shape
in which each text is a numbered tracer.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from optimum_tpu.text.chat import repairs
from optimum_tpu.text.chat.conversation import INSTRUCTING_ROLES, Message, Tool
from optimum_tpu.text.chat.repairs import Messages, Repair
from optimum_tpu.text.escaping import Escaper
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.tokenizer import ChatTemplateError, Tokenizer

_TRIAL_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TRIAL_TOOL = Tool("trial_function", "A trial.", _TRIAL_SCHEMA)
_TRACER = re.compile(r"tracer(\d+)x")


@dataclass(frozen=True)
class _Habits:
    """How a template wants its messages."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    repairs: tuple[Repair, ...] = ()  # in the order in which they are applied


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._source = str(tokenizer.inner.chat_template or "")
        self._last_whole_shape: tuple[Any, ...] = ()  # the rows of a batch job all have one

    def mentions(self, text: str) -> bool:
        return text in self._source

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template puts the tools that it is given into the prompt."""
        with suppress(ChatTemplateError):
            return TRIAL_TOOL.name in self._render(_Habits(), repairs.PLAIN_TRIAL[:1], [TRIAL_TOOL])
        return False

    @property
    def writes_calls(self) -> bool:
        """Whether the template has a form of its own for calls. If not, they are written as text."""
        return {repairs.CALLS_AS_BARE_TEXT, repairs.CALLS_AS_TAGGED_TEXT}.isdisjoint(self._habits.repairs)

    @property
    def writes_several_calls(self) -> bool:
        return repairs.ONE_CALL_A_TURN not in self._habits.repairs

    def render(
        self, messages: Messages, tools: Sequence[Tool] = (), escaper: Escaper | None = None, **variables: Any
    ) -> str:
        return self._render(self._habits, messages, tools, escaper, **variables)

    def check_nothing_is_lost(self, messages: Messages, tools: Sequence[Tool], **variables: Any) -> None:
        """Refuses a conversation of which the template would skip a part. It may skip past thinking."""
        traced, tracers = _with_tracers(messages)
        shape = (traced, tools, variables)
        if shape == self._last_whole_shape:
            return
        written = _tracers_in(self.render(traced, tools, **variables))
        if lost := next((place for number, place in enumerate(tracers) if number not in written), None):
            index, field = lost
            what = f"the `{field}` of message {index}, whose role is `{messages[index].role}`"
            raise ChatTemplateError(f"this model's chat template would leave out {what}")
        self._last_whole_shape = shape

    @cached_property
    def _habits(self) -> _Habits:
        """Adopts each habit or repair without which a trial fails, and with which it passes."""
        habits = _Habits()

        def better(changed: _Habits, *trials: Messages) -> _Habits:
            helps = not self._passes(habits, trials) and self._passes(changed, trials)
            return changed if helps else habits

        habits = better(replace(habits, content_as_parts=True), repairs.PLAIN_TRIAL)
        habits = better(replace(habits, arguments_as_text=True), repairs.CALL_TRIAL)
        as_text = repairs.CALLS_AS_TAGGED_TEXT if self.mentions("<tool_call>") else repairs.CALLS_AS_BARE_TEXT
        for repair in repairs.repairs(as_text):
            habits = better(replace(habits, repairs=(repair, *habits.repairs)), *repair.trials)
        return habits

    def _passes(self, habits: _Habits, trials: Sequence[Messages]) -> bool:
        """Tells whether all of each trial is written, with no instruction moved before an earlier message."""
        for trial in trials:
            traced, tracers = _with_tracers(trial)
            tools = [TRIAL_TOOL] if self.shows_tools and any(message.tool_calls for message in trial) else []
            try:
                text = self._render(habits, traced, tools)
            except ChatTemplateError:
                return False
            places = _tracers_in(text)
            instructions = [n for n, (index, _) in enumerate(tracers) if n and trial[index].role in INSTRUCTING_ROLES]
            if len(places) < len(tracers) or any(places[n] < places[n - 1] for n in instructions):
                return False
            if "'type': 'text'" in text:  # it wrote a list of parts as Python does
                return False
        return True

    def _render(
        self,
        habits: _Habits,
        messages: Messages,
        tools: Sequence[Tool],
        escaper: Escaper | None = None,
        **variables: Any,
    ) -> str:
        if not re.search(r"\bdeveloper\b", self._source):
            messages = [replace(x, role="system") if x.role == "developer" else x for x in messages]
        for repair in habits.repairs:
            messages = list(repair.apply(messages))
        inputs = {
            "messages": [_as_dictionary(message, habits) for message in messages],
            "tools": [tool.for_template() for tool in tools] or None,
            **variables,
        }
        return self.tokenizer.render_chat(**(escaper.escape(inputs) if escaper else inputs))


def _as_dictionary(message: Message, habits: _Habits) -> Json:
    fields = message.for_template()
    if habits.content_as_parts:
        fields["content"] = [{"type": "text", "text": message.content}]
    if habits.arguments_as_text:
        for call, written in zip(message.tool_calls, fields.get("tool_calls", ())):
            written["function"]["arguments"] = call.arguments_as_text
    return fields


def _with_tracers(messages: Messages) -> tuple[list[Message], list[tuple[int, str]]]:
    """Returns the messages with tracers for their texts, and the message and field of each tracer."""
    places: list[tuple[int, str]] = []

    def tracer(index: int, field: str) -> str:
        places.append((index, field))
        return f"tracer{len(places) - 1}x"

    traced = [
        replace(
            message,
            name=tracer(index, "name") if message.name and message.role == "user" else message.name,
            content=tracer(index, "content") if message.content.strip() else message.content,
            reasoning_content=message.reasoning_content and "Thinking.",
            tool_calls=[
                replace(call, name=tracer(index, "tool_calls"), arguments={"x": tracer(index, "tool_calls")})
                for call in message.tool_calls
            ],
        )
        for index, message in enumerate(messages)
    ]
    return traced, places


def _tracers_in(text: str) -> dict[int, int]:
    """Returns where each tracer stands in the text."""
    return {int(match[1]): match.start() for match in _TRACER.finditer(text)}

"""Derives a model's `ReplyFormat` from its chat template, by having it write replies whose parts are known."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from optimum_tpu.text.chat import marks
from optimum_tpu.text.chat.conversation import REASONING_FIELDS, Message, ToolCall
from optimum_tpu.text.chat.formats import (
    KNOWN_THINKING,
    OTHER_HEADERS,
    Arguments,
    CallFormat,
    JsonArguments,
    LiteralArguments,
    ReplyFormat,
    TaggedArguments,
    Thinking,
)
from optimum_tpu.text.chat.marks import ID, NAME, common_end, common_start
from optimum_tpu.text.chat.template import TRIAL_TOOL, ChatTemplate
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.tokenizer import ChatTemplateError

_QUESTION = "trialquestion"
_THOUGHT = "trialthought"
_CONTENT = "trialcontent"
_ARGUMENTS = {"keya": "valuea", "keyb": 7654321, "keyc": "valuec"}
_WRITTEN_ARGUMENTS = re.compile("keya(.*?)valuea(.*?)keyb(.*?)7654321(.*?)keyc.*?valuec", re.DOTALL)
_CALLS = [ToolCall(f"trialid0{number}", TRIAL_TOOL.name, _ARGUMENTS) for number in (1, 2)]


def derive_format(template: ChatTemplate) -> ReplyFormat:
    response_template = getattr(template.tokenizer.inner, "response_template", None)
    replies = _Replies(template)
    thinking = _written_thinking(replies) or _declared_thinking(response_template) or _known_thinking(template)
    if thinking and any(template.mentions(line_break + thinking.opening) for line_break in ("\n", r"\n")):
        thinking = replace(thinking, on_a_new_line=True)
    closing = thinking.closing if thinking else None

    before_content, _, turn_end = replies.write(_CONTENT).partition(_CONTENT)
    content_opening = _after(before_content, closing)
    content_opening = content_opening if marks.tags(content_opening) else ""
    between = replies.write(_CONTENT, reasoning_content=_THOUGHT).partition(_THOUGHT)[2].partition(_CONTENT)[0]
    next_message = _after(between, closing).removesuffix(content_opening) if content_opening else ""

    def without_opening(text: str) -> str:
        head, name, rest = text.partition(TRIAL_TOOL.name)
        return _after(_after(head, closing), next_message) + name + rest

    one_call = without_opening(replies.write("", tool_calls=_CALLS[:1]))
    two_calls = without_opening(replies.write("", tool_calls=_CALLS)) if template.writes_several_calls else ""
    calls = _call_format(one_call, two_calls, turn_end)
    before_preamble = replies.write(_CONTENT, tool_calls=_CALLS[:1]).partition(_CONTENT)[0] if content_opening else ""
    others = OTHER_HEADERS.get(content_opening, ())
    if thinking and before_preamble and thinking.opening not in before_preamble:
        others += (before_preamble,)
    return ReplyFormat(thinking, calls, content_opening, next_message, turn_end, others, response_template)


class _Replies:
    """Has a template write the assistant's turn, from where the prompt for it ends."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.header = self._after_question(add_generation_prompt=True)

    def write(self, content: str, **fields: Any) -> str:
        text = self.whole(content, **fields)
        return text.removeprefix(common_start(self.header, text))

    def whole(self, content: str, **fields: Any) -> str:
        return self._after_question(Message("assistant", content, **fields), add_generation_prompt=False)

    def _after_question(self, *reply: Message, add_generation_prompt: bool) -> str:
        messages = [Message("user", _QUESTION), *reply]
        tools = [TRIAL_TOOL] if self._template.shows_tools else []
        try:
            text = self._template.render(messages, tools, add_generation_prompt=add_generation_prompt)
        except ChatTemplateError:
            return ""
        return text.rpartition(_QUESTION)[2]


def _after(text: str, mark: str | None) -> str:
    return text.rpartition(mark)[2] if mark else text


def _written_thinking(replies: _Replies) -> Thinking | None:
    """Finds the marks around thinking. Some templates write it only before a call."""
    for content, calls in ((_CONTENT, []), ("", _CALLS[:1])):
        before, found, after = replies.whole(content, reasoning_content=_THOUGHT, tool_calls=calls).partition(_THOUGHT)
        if not (found and marks.tags(before) and marks.tags(after)):
            continue
        opening = before.removeprefix(common_start(replies.header, before))
        if not opening.strip():  # the prompt itself opens the block
            opening = before[before.rindex(marks.tags(before)[-1]) :]
        return Thinking(opening.strip("\n"), marks.tags(after)[0])
    return None


def _declared_thinking(response_template: Json | None) -> Thinking | None:
    fields = response_template["fields"] if response_template else {}
    for name in REASONING_FIELDS:
        opening, closing = (_literal(fields.get(name, {}), end) for end in ("open", "close"))
        if opening and closing:
            return Thinking(opening, closing)
    return None


def _literal(field: Json, end: str) -> str | None:
    """Returns the mark at one end of a response template's field, if it is one text, apart from white space."""
    if end in field:
        return field[end] if isinstance(field[end], str) else field[end][0]
    pattern = re.sub(r"\\[sn][*+?]", "", field.get(f"{end}_pattern", ""))
    text = re.sub(r"\\(\W)", r"\1", pattern)
    return text if text and re.fullmatch(pattern, text) else None


def _known_thinking(template: ChatTemplate) -> Thinking | None:
    special = template.tokenizer.special_tokens.values()
    return next((x for x in KNOWN_THINKING if template.mentions(x.closing) or x.closing in special), None)


def _call_format(one_call: str, two_calls: str, turn_end: str) -> CallFormat | None:
    """Finds the format in what stands around the arguments, in a turn with one call and in a turn with two.

    start = before + opening        middle = closing + between + opening        end = closing + after
    """
    one_call, two_calls = (_with_placeholders(x.removesuffix(common_end(x, turn_end))) for x in (one_call, two_calls))
    written = _WRITTEN_ARGUMENTS.search(one_call)
    if not written or NAME not in one_call[: written.start()]:
        return None
    found = _tagged_arguments(written) or _bracketed_arguments(written)
    if found is None:
        return None
    start, _, end = one_call.partition(found.text)
    if two_calls.count(found.text) != 2 or not marks.tags(start):  # only tags set calls apart for certain
        opening = start.lstrip("\n" if marks.tags(start) else None)
        return CallFormat(opening, found.notation, end, before=start.removesuffix(opening).lstrip("\n"))

    _, middle, _ = two_calls.split(found.text)
    opening = common_end(start, middle).lstrip("\n")
    if NAME not in opening:
        return None
    closing = common_start(end, middle.removesuffix(opening)).rstrip("\n")
    return CallFormat(
        opening,
        found.notation,
        closing,
        before=start.removesuffix(opening).lstrip("\n"),
        between=middle.removesuffix(opening).removeprefix(closing),
        after=end.removeprefix(closing).rstrip("\n"),
    )


def _with_placeholders(text: str) -> str:
    text = re.sub(r',\s*"id":\s*"trialid0\d"', "", text)  # the model makes up none
    text = re.sub(rf"(?<={TRIAL_TOOL.name}:)\d|trialid0\d", ID, text)
    return text.replace(TRIAL_TOOL.name, NAME)


class _Found(NamedTuple):
    notation: Arguments
    text: str  # of all the trial's arguments


def _tagged_arguments(written: re.Match[str]) -> _Found | None:
    """Recognises arguments in which a string ends as a number does, and so has no quotes."""
    before_string, after_string, before_number, after_number = written.groups()
    if after_string != after_number:
        return None
    after_value = common_start(after_number, written.string[written.end() :]).rstrip()
    before_key = common_end(written.string[: written.start()], after_number.removeprefix(after_value))
    if not (after_value and before_key.strip()):
        return None
    notation = TaggedArguments(before_key, before_string, before_number, after_value)
    return _Found(notation, before_key + written[0] + after_value)


def _bracketed_arguments(written: re.Match[str]) -> _Found | None:
    """Recognises arguments between braces or parentheses: JSON, or literals of another notation."""
    _, after_string, assignment, separator = written.groups()
    quote = after_string.removesuffix(separator)
    opening = re.search(r'[{(]\s*"?\Z', written.string[: written.start()])
    closing = re.match(rf"{re.escape(quote)}\s*[)}}]", written.string[written.end() :])
    if not (opening and closing):
        return None
    text = opening[0] + written[0] + closing[0]
    try:
        json.loads(text)
    except ValueError:
        return _Found(LiteralArguments(text[0], assignment, quote, separator, closing=text[-1]), text)
    return _Found(JsonArguments(), text)

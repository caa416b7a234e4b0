"""Derives a model's `ReplyFormat` from its chat template, by having it write replies whose parts are known."""

import json
import re
from dataclasses import replace
from typing import Any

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
_BRACKETS = {"{": "}", "(": ")"}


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


def _call_format(one: str, two: str, turn_end: str) -> CallFormat | None:
    """Finds the format in a turn with one call and a turn with two."""
    one, two = (_with_placeholders(text.removesuffix(common_end(text, turn_end))) for text in (one, two))
    written = _WRITTEN_ARGUMENTS.search(one)
    if not written or NAME not in one[: written.start()]:
        return None
    arguments, left, right = _arguments(one[: written.start()], written, one[written.end() :])
    if arguments is None:
        return None
    text = one[written.start() - len(left) : written.end() + len(right)]
    start, _, end = one.partition(text)
    if two.count(text) != 2 or not marks.tags(start):  # only tags set calls apart for certain
        opening = start.lstrip("\n" if marks.tags(start) else None)
        return CallFormat(opening, arguments, end, before=start.removesuffix(opening).lstrip("\n"))
    _, middle, _ = two.split(text)
    opening = common_end(start, middle).lstrip("\n")
    middle = middle.removesuffix(opening)
    closing = common_start(end, middle).rstrip("\n")
    calls = CallFormat(
        opening,
        arguments,
        closing,
        before=start.removesuffix(opening).lstrip("\n"),
        between=middle.removeprefix(closing),
        after=end.removeprefix(closing).rstrip("\n"),
    )
    return calls if NAME in opening else None


def _with_placeholders(text: str) -> str:
    text = re.sub(r',\s*"id":\s*"trialid0\d"', "", text)  # the model makes up none
    text = re.sub(rf"(?<={TRIAL_TOOL.name}:)\d|trialid0\d", ID, text)
    return text.replace(TRIAL_TOOL.name, NAME)


def _arguments(before: str, written: re.Match[str], after: str) -> tuple[Arguments | None, str, str]:
    """Returns the notation of the arguments, and their text before the first key and after the last value."""
    before_string, after_string, before_other, after_other = written.groups()
    if after_string == after_other:
        after_value = common_start(after_other, after)
        # Both of the marks that can follow a value may begin alike, as with a line break.
        after_value = after_value.rstrip() if after_value.strip() else after_value
        before_key = common_end(before, after_other.removeprefix(after_value))
        is_whole = after_value.strip() and before_key.strip()
        tagged = TaggedArguments(before_key, before_string, before_other, after_value)
        return tagged if is_whole else None, before_key, after_value
    quote = after_string.removesuffix(after_other)
    left = re.search(r'[{(]\s*"?\Z', before)
    right = re.match(rf"{re.escape(quote)}\s*[)}}]", after)
    if not (left and right):
        return None, "", ""
    try:
        json.loads(left[0] + written[0] + right[0])
    except ValueError:
        bracket = left[0][0]
        return LiteralArguments(bracket, before_other, quote, after_other, _BRACKETS[bracket]), left[0], right[0]
    return JsonArguments(), left[0], right[0]

"""The patterns by which a parser finds the marks of a `ReplyFormat`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import regex
from transformers.utils.chat_parsing.response_templates import load_response_template

from optimum_tpu.text.chat import marks
from optimum_tpu.text.chat.declared import DeclaredCalls
from optimum_tpu.text.chat.formats import CallFormat, ReplyFormat
from optimum_tpu.text.chat.marks import NAME, SPACE
from optimum_tpu.text.chat.scanner import Match

_NOTHING = "(?!)"


@dataclass(frozen=True)
class ReplyPatterns:
    format: ReplyFormat
    special_tokens: Collection[str]
    calls: Sequence[CallFormat] = ()  # the formats in which this reply may call
    declared: DeclaredCalls | None = None
    calls_follow_content: bool = True  # or else what looks like one there is the content's own

    @property
    def thinking_begun(self) -> bool:
        return bool(self.format.thinking and self.format.thinking.begun)

    @cached_property
    def thinking_opening(self) -> str:
        return SPACE + marks.pattern(self.format.thinking.opening) if self.format.thinking else _NOTHING

    @cached_property
    def thinking_closing(self) -> str:
        return SPACE + marks.pattern(self.format.thinking.closing) if self.format.thinking else _NOTHING

    @cached_property
    def in_thinking(self) -> str:
        return f"{self.thinking_closing}|(?P<call>{self._call})"

    @property
    def first_call(self) -> str:
        """Matches a call that `in_content` would not."""
        return _NOTHING if self.calls_follow_content else self._call

    @cached_property
    def in_content(self) -> str:
        """Matches a call's opening, or a mark that says nothing."""
        call = self._call if self.calls_follow_content else _NOTHING
        next_message = marks.pattern(self.format.next_message) or _NOTHING
        strays = [regex.escape(token) for token in self.shown_tokens]
        return f"(?P<call>{call})|(?P<next_message>{next_message})|{_any([*self._silent_marks, *strays])}"

    @cached_property
    def shown_tokens(self) -> list[str]:
        """The special tokens that the marks are made of, which decoding must not skip."""
        return [token for token in self.special_tokens if token in self._all_marks]

    def has_mark(self, text: str) -> bool:
        return any(tag in self._all_marks for tag in marks.tags(text))

    @cached_property
    def _all_marks(self) -> str:
        closings = [repr((x.arguments, x.closing, x.between, x.after)) for x in self.calls]
        declared = repr(self.format.response_template["fields"]) if self.format.response_template else ""
        return "".join([*self._marks, *closings, declared.replace("\\", "")])

    @property
    def is_plain(self) -> bool:
        """Whether a reply can hold nothing but content."""
        return not (any(self._marks) or self.declared or self._silent_marks)

    def without_thinking(self) -> "ReplyPatterns":
        return replace(self, format=replace(self.format, thinking=None))

    def format_of(self, opening: Match) -> CallFormat | None:
        """Returns the format of the call that a match opens. None means a declared one."""
        return next((calls for index, calls in enumerate(self.calls) if opening[f"format{index}"] is not None), None)

    def next_call(self, calls: CallFormat) -> str:
        between = marks.pattern(calls.between or "") or "[;,]"
        return f"{SPACE}(?:{between})?{SPACE}{_any([marks.pattern(opening) for opening in calls.openings])}"

    def call_starts(self, text: str) -> list[int]:
        return [match.start() for match in regex.finditer(self._call, text, flags=regex.DOTALL)]

    @cached_property
    def _call(self) -> str:
        derived = [f"(?P<format{index}>{_first_call(calls)})" for index, calls in enumerate(self.calls)]
        return (
            SPACE + _any([*derived, *([self.declared.opening] if self.declared else [])])
            if self.calls or self.declared
            else _NOTHING
        )

    @cached_property
    def _marks(self) -> list[str]:
        format = self.format
        thinking = [format.thinking.opening, format.thinking.closing] if format.thinking else []
        calls = [mark for x in self.calls for mark in (x.before, *x.openings)]
        return [*thinking, *calls, format.content_opening, format.next_message, *format.other_marks]

    @cached_property
    def _silent_marks(self) -> list[str]:
        format = self.format
        headers = [mark for mark in (format.content_opening, *format.other_marks) if mark]
        patterns = [(" ?" if mark.startswith(" ") else "") + marks.pattern(mark) for mark in headers]
        if format.response_template and "content" in format.response_template["fields"]:
            content = load_response_template(format.response_template).fields["content"]
            patterns += [
                rf"(?:{x.pattern})(?<=.)" for x in (content.open_re, content.close_re) if x and not x.match("")
            ]
        return patterns


def _first_call(calls: CallFormat) -> str:
    """Returns the pattern that opens a run of calls. Their common mark may be missing if each has its own."""
    before = marks.pattern(calls.before) + SPACE if calls.before.strip() else ""
    is_optional = before and not calls.opening.startswith(NAME)
    return (f"(?:{before})?" if is_optional else before) + _any([marks.pattern(x) for x in calls.openings])


def _any(patterns: Sequence[str]) -> str:
    return f"(?:{'|'.join(patterns)})" if patterns else _NOTHING

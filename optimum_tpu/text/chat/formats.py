"""How a chat model writes a reply: its thinking, its content and its calls."""

import json
from dataclasses import dataclass, replace
from typing import Any

from optimum_tpu.text.chat.marks import ID, NAME
from optimum_tpu.text.schemas import Json


@dataclass(frozen=True)
class Thinking:
    """The marks around the block of reasoning that may begin a reply."""

    opening: str
    closing: str
    on_a_new_line: bool = False  # the model may write a line break before it
    begun: bool = False  # the prompt ends inside the block


@dataclass(frozen=True)
class JsonArguments:
    """Arguments as one JSON object."""


@dataclass(frozen=True)
class LiteralArguments:
    """Arguments as literals of another notation: Python's `(city='Oslo')`, or an object with bare keys."""

    opening: str
    assignment: str
    quote: str
    separator: str
    closing: str

    @property
    def raw_quote(self) -> str | None:
        """The quote, if it is a mark of its own, between which nothing is escaped."""
        return self.quote if len(self.quote) > 1 else None


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument between marks, a string without quotes."""

    before_key: str
    before_string: str
    before_other: str
    after_value: str

    @property
    def says_types(self) -> bool:
        """Whether the model itself says which values are strings."""
        return self.before_string != self.before_other


Arguments = JsonArguments | LiteralArguments | TaggedArguments


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `before`, then each as `opening`, arguments and `closing` with `between`, then `after`."""

    opening: str  # it holds `marks.NAME`
    arguments: Arguments
    closing: str
    before: str = ""
    between: str | None = None  # None if the template writes only one call in a turn
    after: str = ""

    @property
    def openings(self) -> list[str]:
        """Every spelling of the opening, the template's own first."""
        found = [self.opening]
        for written, other in _OTHER_SPELLINGS:
            found += [opening.replace(written, other) for opening in found if written in opening]
        return list(dict.fromkeys(found))

    def example(self, name: str, arguments: dict[str, Any]) -> str:
        """Returns a call, to show the model. Its arguments are written as JSON."""
        opening = self.opening.replace(NAME, name).replace(ID, "0")
        return f"{self.before}{opening}{json.dumps(arguments)}{self.closing}{self.after}".strip()


@dataclass(frozen=True)
class ReplyFormat:
    thinking: Thinking | None = None
    calls: CallFormat | None = None
    # Some replies are several messages, each with a header that says what it holds.
    content_opening: str = ""
    next_message: str = ""
    turn_end: str = ""
    other_marks: tuple[str, ...] = ()  # which say nothing, and are left out
    response_template: Json | None = None  # the checkpoint's, for what the marks above do not cover

    def after(self, prompt: str, continued: str | None = None) -> "ReplyFormat":
        """Returns the format of what follows a prompt, which may end in a `continued` message of the assistant's.

        A template may open the thinking for the model, or close it as well to switch it off.
        """
        thinking = self.thinking
        if thinking:
            opening, closing = thinking.opening.strip(), thinking.closing.strip()
            if continued is not None:
                begun = continued.lstrip().startswith(opening) and closing not in continued
                thinking = replace(thinking, begun=True) if begun else None
            elif prompt.rstrip().endswith(opening + closing + self.next_message if self.next_message else closing):
                thinking = None
            else:
                thinking = replace(thinking, begun=prompt.rstrip().endswith(opening))
        return replace(self, thinking=thinking, content_opening=self.content_opening if continued is None else "")


# For templates that never write past thinking, so that its marks cannot be derived.
KNOWN_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)
BARE_JSON = CallFormat(f'{{"name": "{NAME}", "arguments": ', JsonArguments(), "}")
TAGGED_JSON = CallFormat(f"<tool_call>\n{BARE_JSON.opening}", JsonArguments(), "}\n</tool_call>", between="\n")

# What a template writes, and what its model may write in that place.
_CHANNEL_CALL = f" to=functions.{NAME}<|channel|>commentary json<|message|>"
_OTHER_SPELLINGS = (
    ('"parameters"', '"arguments"'),
    ('"arguments"', '"parameters"'),
    ('{"name"', '{"type": "function", "name"'),
    ("<tool_call>\n<function=", "<function="),
    (_CHANNEL_CALL, f"<|channel|>commentary to=functions.{NAME} json<|message|>"),
    ("<|channel|>commentary", "<|channel|>analysis"),
    (" json<|message|>", " <|constrain|>json<|message|>"),
    (" json<|message|>", " code<|message|>"),
    (" json<|message|>", "<|message|>"),
)
OTHER_HEADERS: dict[str, tuple[str, ...]] = {
    "<|channel|>final<|message|>": ("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>")
}

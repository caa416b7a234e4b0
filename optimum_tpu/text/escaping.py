"""Keeps the special tokens in a conversation's texts from becoming tokens of the prompt.

Before the template runs, each gets a secret word after its first character. The word is then taken out of the prompt,
which is tokenized apart at those places.
"""

import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, takewhile
from typing import Any, Self


class RenderedText(str):
    """A text that a template wrote. No token may span one of its `breaks`."""

    breaks: Sequence[int]

    def __new__(cls, text: str, breaks: Sequence[int] = ()) -> Self:
        rendered = super().__new__(cls, text)
        rendered.breaks = breaks
        return rendered


def extended(text: str, more: str) -> RenderedText:
    """Returns a text with more after it, and with any breaks that it had."""
    return RenderedText(text + more, text.breaks if isinstance(text, RenderedText) else ())


@dataclass(frozen=True)
class FilledText:
    """A prompt without a chat template, in which only the author's own parts may spell special tokens."""

    parts: Sequence[str]  # the author's and the data's by turns, the author's first

    def __str__(self) -> str:
        return "".join(self.parts)


class Escaper:
    def __init__(self, tokens: Collection[str]) -> None:
        words = sorted({token for token in tokens if len(token) > 1 and not token.isspace()})
        self._token = re.compile(_any_of(words) if words else "(?!)")  # many times as quick to look for as the next
        self._token_start = re.compile(f"(?={self._token.pattern}).", re.DOTALL)
        self._secret = secrets.token_hex(12)  # letters and digits, which no template escapes

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with the tokens broken in all its strings and keys."""
        if isinstance(value, str):
            return self._token_start.sub(rf"\g<0>{self._secret}", value) if self._token.search(value) else value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def join(self, filled: FilledText) -> RenderedText:
        """Returns the whole text, with each token broken that does not lie within one of the author's parts."""
        text = str(filled)
        breaks = {match.end() for match in self._token_start.finditer(text)}
        starts = list(accumulate(map(len, filled.parts), initial=0))
        for start, part in zip(starts[::2], filled.parts[::2]):
            breaks.difference_update(start + match.end() for match in self._token_start.finditer(part))
        return RenderedText(text, sorted(breaks))

    def break_up(self, text: str, mark: str) -> str:
        """Returns the text with a further mark broken."""
        return text.replace(mark, mark[:1] + self._secret + mark[1:])

    def restore(self, text: str) -> RenderedText:
        parts = text.split(self._secret)
        return RenderedText("".join(parts), list(accumulate(map(len, parts[:-1]))))


def _any_of(words: list[str]) -> str:
    """Returns a pattern for the start of any of the sorted words: a tree, since there can be thousands."""
    shared = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(words[0], words[-1])))
    if shared == words[0]:
        return re.escape(shared)
    rests = (word[len(shared) :] for word in words)
    branches = (_any_of(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"

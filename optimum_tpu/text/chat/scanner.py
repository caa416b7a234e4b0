"""Reads a text that is still arriving, so that a parser can be written as if it had all of it.

Its methods are generators, which yield None where they must wait for more. They decide only what more text could not
change, so it does not matter how the text is cut.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Any, TypeVar

import regex

from optimum_tpu.text.chat.deltas import Delta

T = TypeVar("T")
Reading = Generator[Delta | None, None, T]  # it yields what it has read, or None to wait
Match = Any  # regex's
Emit = Callable[[str], Delta | None]


class MalformedCall(Exception):
    """The text is not what the call's format allows there."""


@lru_cache(1024)
def _compiled(pattern: str) -> tuple[regex.Pattern, regex.Pattern]:
    """Returns the pattern, and one that matches partially wherever the first would want to see more text.

    A whole match would hide a longer one that has only begun. The second can never succeed, so every branch is tried.
    """
    return regex.compile(pattern, regex.DOTALL), regex.compile(f"(?:{pattern})(*FAIL)", regex.DOTALL)


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.cut_short = False  # it ended for want of tokens, so its end closes nothing
        self.record: list[str] | None = None  # gets the text as it is read

    def end(self, cut_short: bool) -> None:
        self.ended = True
        self.cut_short = cut_short

    def take(self, pattern: str) -> Reading[Match | None]:
        """Reads past the pattern, if it comes next."""
        whole, partial = _compiled(pattern)
        while not self.ended and partial.match(self.unread, partial=True):
            yield None
        match = self._unless_cut(whole.match, pattern)
        if match:
            self._advance(match.end())
        return match

    def expect(self, pattern: str) -> Reading[Match]:
        if match := (yield from self.take(pattern)):
            return match
        raise MalformedCall

    def until(self, pattern: str, emit: Emit) -> Reading[Match | None]:
        """Passes the text before the pattern to `emit` as it comes, and reads past the pattern. None means the end."""
        whole, partial = _compiled(pattern)
        while True:
            match = self._unless_cut(whole.search, pattern)
            undecided = None if self.ended else partial.search(self.unread, partial=True)
            if undecided and match and undecided.start() <= match.start():
                match = None
            found = match or undecided
            stop = found.start() if found else len(self.unread)
            if stop and (delta := emit(self._advance(stop))):
                yield delta
            if match:
                self._advance(len(match[0]))
                return match
            if self.ended:
                return None
            yield None

    def _unless_cut(self, find: Callable[[str], Match | None], pattern: str) -> Match | None:
        """Finds the pattern. In a text that was cut short, `\\Z` must not match, so a character stands before it."""
        if not (self.cut_short and r"\Z" in pattern):
            return find(self.unread)
        match = find(self.unread + "\0")
        return match if match and match.end() <= len(self.unread) else None

    def _advance(self, count: int) -> str:
        text = self.unread[:count]
        self.unread = self.unread[count:]
        if self.record is not None:
            self.record.append(text)
        return text

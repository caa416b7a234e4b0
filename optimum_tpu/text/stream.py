"""Turns tokens into text as they arrive, and watches it for stop strings."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]
_CONTEXT = 8  # tokens of the prompt that are decoded along with the first new ones
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Detokenizer:
    """A token's text depends on its neighbours: SentencePiece drops a leading space, and a character may span tokens.

    So each token is decoded behind a few earlier ones, and their own text is cut off again.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context = list(prompt[-_CONTEXT:])
        self._held: list[int] = []
        while self._context and decode(self._context).startswith("\ufffd"):  # it began inside a character
            del self._context[0]

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        self._held.append(token)
        text = self._pending()
        if text.endswith("\ufffd") and len(self._held) < _LONGEST_CHARACTER * _CONTEXT:
            return ""
        if self._decode(self._held):  # a skipped special token is no context for the next one
            self._context = self._held
        else:
            self._context = (self._context + self._held) if text else self._context
        self._held = []
        return text

    def flush(self) -> str:
        """What is held back at the end: a character that was cut short."""
        text = self._pending() if self._held else ""
        self._held = []
        return text

    def _pending(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        return after[len(before) :] if after.startswith(before) else self._decode(self._held)


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever might still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        if self.matched is not None:
            return ""
        text = self._held + text
        # The match that is complete first wins, so the result does not depend on how the text was cut into pieces.
        ends = [(text.index(stop) + len(stop), -len(stop), stop) for stop in self._stops if stop in text]
        if ends:
            end, _, self.matched = min(ends)
            self._held = ""
            return text[: end - len(self.matched)]
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0) + 1), len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

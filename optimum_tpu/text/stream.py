"""Turns tokens into text as they arrive, and watches it for stop strings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from optimum_tpu.engine.request import Finish, NoSuchVariantError, NoTokenError, Request, Token, Update
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.deltas import Delta

Decode = Callable[[list[int]], str]
FinishReason = Literal["length", "eos", "stop"]  # the last is a stop string
# The errors in an update that concern its request alone. After any other, the engine itself has failed.
REQUEST_ERRORS = (NoTokenError, NoSuchVariantError, InvalidInputError)

_CONTEXT_TOKENS = 8  # of the prompt, which are decoded along with the first new ones
_MAX_HELD_TOKENS = 32  # a character has at most four, so a longer run of broken ones is not worth waiting for
_BROKEN_CHARACTER = "\ufffd"


@dataclass(slots=True)  # not frozen, like an `Update`
class Piece:
    """A token of a reply, and the text that it released."""

    index: int  # of its sequence, among those submitted together
    token: Token | None  # None if no token was asked for
    text: str
    offset: int  # where the token begins in the generated text
    finish_reason: FinishReason | None  # in a reply's last piece, and only there
    prompt: tuple[Token, ...] | None  # in the first piece, if the prompt's logprobs were asked for
    deltas: Sequence[Delta] = ()  # what the text adds to a chat's reply


class ReplyDecoder:
    """Turns the updates of one request into pieces of text, and ends the reply at a stop string.

    The engine knows nothing of stop strings: the caller cancels the request when a piece has a `finish_reason`.
    With `keep_stop`, the text ends with its stop string, so none of it is held back.
    """

    def __init__(
        self, request: Request, decode: Decode, stop: Sequence[str] | None = None, keep_stop: bool = False
    ) -> None:
        self.request = request
        self.generated_tokens = 0
        self.cached_tokens = 0  # of the prompt, known from the first update on
        self.finished = False
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stops = StopStrings(stop or ())
        self._keep_stop = keep_stop
        self._decoded_characters = 0
        self._released_characters = 0  # those that the stop strings have let through

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stops.matched

    def push(self, update: Update) -> list[Piece]:
        """Returns a piece for each token of the request's next update, up to the one that ends the reply."""
        self.cached_tokens = update.cached_tokens
        tokens = update.scored_tokens()
        pieces = []
        for token in tokens[:-1]:
            pieces.append(self._piece(update, token, finish=None))
            if self.finished:
                return pieces
        pieces.append(self._piece(update, tokens[-1] if tokens else None, update.finish))
        return pieces

    def _piece(self, update: Update, token: Token | None, finish: Finish | None) -> Piece:
        prompt = None if self.generated_tokens else update.prompt
        decoded = ""
        if token:
            self.generated_tokens += 1
            if finish != "eos":
                decoded = self._detokenizer.push(token.id)
        if finish:
            decoded += self._detokenizer.flush()

        released = self._stops.push(decoded, self.generated_tokens > self.request.min_new_tokens)
        if finish:
            released += self._stops.flush()
        offset = self._decoded_characters
        self._decoded_characters += len(decoded)
        self._released_characters += len(released)

        finish_reason: FinishReason | None = None
        if self._stops.matched is not None:
            finish_reason = "stop"
            stop_end = self._released_characters + len(self._stops.matched)
            decoded = decoded[: stop_end - offset]
        elif finish:
            finish_reason = "eos" if finish == "eos" else "length"
        self.finished = finish_reason is not None
        return Piece(update.index, token, decoded if self._keep_stop else released, offset, finish_reason, prompt)


def decode_after(decode: Decode, context: list[int], tokens: list[int], context_text: str | None = None) -> str:
    """Returns the text of `tokens` where they follow `context`, whose own text the caller may know already.

    A token's text depends on its neighbours: SentencePiece drops a leading space, and a character may span tokens.
    """
    before = decode(context) if context_text is None else context_text
    whole = decode(context + tokens)
    return whole[len(before) :] if whole.startswith(before) else decode(tokens)


class Detokenizer:
    """Decodes one token at a time, each behind a few earlier ones."""

    def __init__(self, decode: Decode, prompt: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._context_text: str | None = None
        self._held: list[int] = []
        while self._context and decode(self._context).startswith(_BROKEN_CHARACTER):  # it began inside a character
            del self._context[0]

    def push(self, token: int) -> str:
        """Returns the text that this token completes, which may be none."""
        self._held.append(token)
        text = decode_after(self._decode, self._context, self._held, self._context_text)
        if text.endswith(_BROKEN_CHARACTER) and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        if own_text := self._decode(self._held):  # a skipped special token is no context for the next one
            self._context = self._held
            self._context_text = own_text
        elif text:
            self._context += self._held
            self._context_text = None
        self._held = []
        return text

    def finish_with(self, tokens: Sequence[int]) -> str:
        """Returns all the text that is left, if these tokens are the last."""
        self._held += tokens
        return self.flush()

    def flush(self) -> str:
        """Returns what is held back at the end: a character that was cut short."""
        text = decode_after(self._decode, self._context, self._held) if self._held else ""
        self._held = []
        return text


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever might still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that can be passed on. Without `may_stop`, a stop string that ends in `text` is text."""
        if not self._stops:
            return text
        if self.matched is not None:
            return ""
        old_length = len(self._held)
        text = self._held + text
        match = self._first_match(text, old_length) if may_stop else None
        if match:
            start, self.matched = match
            self._held = ""
            return text[:start]
        start = self._possible_start(text)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Returns what is held back at the end: the beginning of a stop string that never came."""
        text = self._held
        self._held = ""
        return text

    def _first_match(self, text: str, old_length: int) -> tuple[int, str] | None:
        """Returns the start and the stop string of the first match that ends after `old_length` characters.

        The match that ends first wins, and then the longest, so that it does not matter how the text was cut.
        """
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, old_length - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        _, start, stop = min(matches)
        return start, stop

    def _possible_start(self, text: str) -> int:
        """Returns where the longest tail begins that could grow into a stop string, or the text's length."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)

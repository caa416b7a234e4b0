"""Turns the updates of a chat's request into pieces that carry their deltas."""

from collections.abc import Sequence

from optimum_tpu.engine.request import Finish, Request, Token, Update
from optimum_tpu.text.chat.deltas import CallEnd, Delta, TextDelta
from optimum_tpu.text.chat.parser import ReplyParser
from optimum_tpu.text.stream import Decode, Piece, ReplyDecoder, StopStrings


class ChatDecoder(ReplyDecoder):
    """A stop string ends the content, and never the thinking or a call. One that holds a mark ends any of them."""

    def __init__(self, request: Request, decode: Decode, stop: Sequence[str], parser: ReplyParser | None) -> None:
        anywhere = [text for text in stop if parser is None or parser.patterns.has_mark(text)]
        super().__init__(request, decode, anywhere)
        self.call_count = 0
        self.reasoning_tokens = 0
        self._parser = parser
        self._content_stops = StopStrings([text for text in stop if text not in anywhere])

    @property
    def matched_stop(self) -> str | None:
        return self._content_stops.matched or super().matched_stop

    def _piece(self, update: Update, token: Token | None, finish: Finish | None) -> Piece:
        piece = super()._piece(update, token, finish)
        if self._parser is None:
            piece.deltas = [TextDelta("content", piece.text)] if piece.text else []
            return piece
        deltas = self._parser.push(piece.text)
        if piece.finish_reason:
            deltas += self._parser.finish(cut_short=piece.finish_reason == "length")
        piece.deltas = self._until_stop(deltas, is_last=self.finished)
        if self._content_stops.matched is not None:
            piece.finish_reason = "stop"
            self.finished = True
        for delta in piece.deltas:
            self.call_count += isinstance(delta, CallEnd)
            if isinstance(delta, TextDelta) and delta.kind == "reasoning" and not self.call_count:
                self.reasoning_tokens = self.generated_tokens
        return piece

    def _until_stop(self, deltas: list[Delta], is_last: bool) -> list[Delta]:
        stops = self._content_stops
        passed: list[Delta] = []

        def add_content(text: str) -> None:
            if text:
                passed.append(TextDelta("content", text))

        for delta in deltas:
            if isinstance(delta, TextDelta) and delta.kind == "content":
                add_content(stops.push(delta.text, self.generated_tokens > self.request.min_new_tokens))
            elif stops.matched is None:
                add_content(stops.flush())
                passed.append(delta)
        if is_last:
            add_content(stops.flush())
        return passed

"""Turns the updates of a chat's request into pieces that carry their deltas."""

from collections.abc import Sequence

from optimum_tpu.engine.request import Finish, Request, Token, Update
from optimum_tpu.text.chat.deltas import CallEnd, Delta, TextDelta
from optimum_tpu.text.chat.parser import ReplyParser
from optimum_tpu.text.stream import Decode, Piece, ReplyDecoder


class ChatDecoder(ReplyDecoder):
    def __init__(self, request: Request, decode: Decode, stop: Sequence[str], parser: ReplyParser | None) -> None:
        super().__init__(request, decode, stop)
        self.call_count = 0
        self.reasoning_tokens = 0
        self._parser = parser

    def _piece(self, update: Update, token: Token | None, finish: Finish | None) -> Piece:
        piece = super()._piece(update, token, finish)
        if self._parser is None:
            piece.deltas = [TextDelta("content", piece.text)] if piece.text else []
            return piece
        deltas: list[Delta] = list(self._parser.push(piece.text))
        if piece.finish_reason:
            deltas += self._parser.finish(cut_short=piece.finish_reason == "length")
        self.call_count += sum(isinstance(delta, CallEnd) for delta in deltas)
        self.reasoning_tokens += any(isinstance(delta, TextDelta) and delta.kind == "reasoning" for delta in deltas)
        piece.deltas = deltas
        return piece

"""Gathers the updates of one sequence into a choice."""

from collections.abc import Callable, Sequence
from typing import Protocol

from optimum_tpu.batch.outcomes import Choice
from optimum_tpu.engine.request import Request, Update
from optimum_tpu.text.chat.deltas import Delta, TextDelta
from optimum_tpu.text.chat.messages import whole_message
from optimum_tpu.text.chat.reply import ReplyPlan
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Detokenizer, Piece

SpellLogprobs = Callable[[list[Piece]], list[Json] | Json]


class ChoiceBuilder(Protocol):
    def take(self, update: Update) -> Choice | None:
        """Takes the sequence's next update. Returns the choice, as soon as it is whole."""


class WholeTextBuilder:
    """Decodes and parses a choice once, at its end. It serves where only the engine can end the choice."""

    def __init__(self, request: Request, plan: ReplyPlan) -> None:
        self._request = request
        self._plan = plan
        self._tokens: list[int] = []

    def take(self, update: Update) -> Choice | None:
        self._tokens += update.tokens
        if not update.finish:
            return None
        cut_short = update.finish != "eos"
        text_tokens = self._tokens if cut_short else self._tokens[:-1]
        text = Detokenizer(self._plan.decode, self._request.prompt).finish_with(text_tokens)
        parser = self._plan.parser()
        deltas: list[Delta] = parser.push(text) + parser.finish(cut_short) if parser else [TextDelta("content", text)]
        return Choice(whole_message(deltas), "length" if cut_short else "eos", len(self._tokens))


class TokenwiseBuilder:
    """Decodes a choice token by token, so that a stop string ends it at once, and each logprob has its offset."""

    def __init__(
        self, request: Request, plan: ReplyPlan, stop: Sequence[str] | None, spell_logprobs: SpellLogprobs
    ) -> None:
        self._decoder = plan.decoder(request, stop)
        self._spell_logprobs = None if request.logprobs is None else spell_logprobs
        self._pieces: list[Piece] = []

    def take(self, update: Update) -> Choice | None:
        self._pieces += self._decoder.push(update)
        ending = self._pieces[-1].finish_reason
        if ending is None:
            return None
        message = whole_message([delta for piece in self._pieces for delta in piece.deltas])
        logprobs = self._spell_logprobs(self._pieces) if self._spell_logprobs else None
        return Choice(message, ending, self._decoder.generated_tokens, logprobs)

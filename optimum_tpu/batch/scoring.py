"""The task of a row whose text is scored."""

import math
from collections.abc import Sequence
from dataclasses import replace

from optimum_tpu.batch.outcomes import Score
from optimum_tpu.batch.rows import Row
from optimum_tpu.engine.request import Update
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.escaping import extended
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.tokenizer import PromptText

_MAX_LOSS = 700  # its exponential still fits a float
_SCORING = GenerationParameters(max_new_tokens=0, prompt_logprobs=True, use_checkpoint_defaults=False)


def texts_to_score(row: Row, model: RequestMaker) -> list[PromptText]:
    """Returns the row's whole text, and then its prompt alone if it has a completion."""
    prompt = row.prompt
    if isinstance(prompt, Conversation):
        prompt = replace(prompt, add_generation_prompt=bool(row.completion))
    context = model.write(prompt)
    if not row.completion:
        return [context]
    whole = extended(context.text, row.completion)
    model.check_length(whole)
    return [replace(context, text=whole), context]


class ScoringTask:
    """Scores the tokens that follow the `context`, which they begin with."""

    needs_each_update = False

    def __init__(
        self, model: RequestMaker, adapter: str | None, tokens: Sequence[int], context: Sequence[int] = ()
    ) -> None:
        # A token that spans the joint counts as the completion's. The first of all has nothing to be predicted from.
        self._first_scored = max(1, _common_prefix_length(context, tokens))
        if len(tokens) <= self._first_scored:
            raise InvalidInputError("there is nothing to score: the first token has no probability, and none follows")
        self.requests = [model.request(tokens, replace(_SCORING, adapter=adapter))]

    def has_ended(self, index: int) -> bool:
        return False

    def take(self, update: Update) -> Score:
        assert update.prompt
        logprobs = [token.logprob for token in update.prompt[self._first_scored :] if token.logprob is not None]
        log_likelihood = sum(logprobs)
        loss = -log_likelihood / len(logprobs)
        if math.isnan(loss) or loss >= _MAX_LOSS:  # JSON has neither NaN nor infinity
            raise InvalidInputError("the perplexity is not finite (float16 can overflow: try bfloat16)")
        return Score(log_likelihood, math.exp(loss), len(update.prompt), len(logprobs))


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (ours, theirs) in enumerate(zip(first, second)):
        if ours != theirs:
            return index
    return min(len(first), len(second))

"""One row's work: the request that it makes of the engine, and the result that its updates add up to."""

import math
from dataclasses import replace
from typing import Any

from optimum_tpu.batch.parameters import merge
from optimum_tpu.batch.rows import Row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.engine.request import Request, Update
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.loading.load import Loaded
from optimum_tpu.text.parameters import DEFAULT_NEW_TOKENS, default_sampling, eos_token_ids, with_parameters
from optimum_tpu.text.stream import Detokenizer, StopStrings
from optimum_tpu.text.tokenizer import Tokenizer


class Generation:
    def __init__(self, row: Row, position: int, settings: Settings, loaded: Loaded, tokenizer: Tokenizer) -> None:
        prompt = tokenizer.encode(row.prompt) if isinstance(row.prompt, str) else tokenizer.encode_chat(row.prompt)
        parameters, config = merge(settings.parameters, row.parameters), loaded.generation_config
        # Rows that share the job's seed draw apart, by position. A row's own seed draws the same wherever it stands.
        defaults = replace(default_sampling(config), seed=0, choice=0 if "seed" in row.parameters else position)
        room = max(1, loaded.engine.limits.max_total_tokens - len(prompt))
        self.request = Request(
            prompt,
            parameters.get("max_new_tokens", min(room, DEFAULT_NEW_TOKENS)),
            with_parameters(parameters, defaults),
            eos_token_ids(config),
            parameters.get("min_new_tokens", 0),
        )
        self._decode, self._stop = tokenizer.decode, parameters.get("stop", ())
        self._tokens: list[int] = []
        self._watch = (Detokenizer(self._decode, prompt), StopStrings(self._stop)) if self._stop else None

    @property
    def watches(self) -> bool:
        """Whether it may end before the engine ends it, and so must see each update at once."""
        return self._watch is not None

    def take(self, update: Update) -> dict[str, Any] | None:
        """Returns the result as soon as there is one."""
        assert update.token
        self._tokens.append(update.token.id)
        if self._watch and not update.finish:
            detokenizer, stops = self._watch
            stops.push(detokenizer.push(update.token.id))
            return None if stops.matched is None else self._result(eos=False)
        return self._result(eos=update.finish == "eos") if update.finish else None

    def _result(self, eos: bool) -> dict[str, Any]:
        prompt, tokens = list(self.request.prompt), self._tokens[:-1] if eos else self._tokens
        before, whole = self._decode(prompt), self._decode(prompt + tokens)  # alone, it might lose a leading space
        stops = StopStrings(self._stop)
        text = stops.push(whole[len(before) :] if whole.startswith(before) else self._decode(tokens)) + stops.flush()
        return {
            "text": text,
            "finish_reason": "stop" if eos or stops.matched is not None else "length",
            "prompt_tokens": len(prompt),
            "completion_tokens": len(self._tokens),
        }


class Scoring:
    watches = False

    def __init__(self, row: Row, tokenizer: Tokenizer) -> None:
        if isinstance(row.prompt, str):
            text, special = row.prompt, True
        else:
            text, special = tokenizer.render_chat(row.prompt, add_generation_prompt=bool(row.completion)), False
        tokens = tokenizer.encode(text + (row.completion or ""), special)
        context = tokenizer.encode(text, special) if row.completion else []
        # A token that spans the joint counts as the completion's. The first of all has nothing to be predicted from.
        self._first = max(1, next((i for i, (a, b) in enumerate(zip(context, tokens)) if a != b), len(context)))
        if len(tokens) <= self._first:
            raise InvalidInputError("there is nothing to score: the first token has no probability, and none follows")
        self.request = Request(tokens, 0, prompt_logprobs=True)

    def take(self, update: Update) -> dict[str, Any]:
        assert update.prompt
        logprobs = [token.logprob for token in update.prompt[self._first :] if token.logprob is not None]
        total = sum(logprobs)
        if not -total / len(logprobs) < 700:  # also true of NaN; JSON has neither that nor infinity
            raise InvalidInputError("the perplexity is not finite (float16 can overflow: try bfloat16)")
        return {
            "log_likelihood": total,
            "perplexity": math.exp(-total / len(logprobs)),
            "prompt_tokens": len(update.prompt),
            "scored_tokens": len(logprobs),
        }

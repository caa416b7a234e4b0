"""Makes one embedding of a text as the checkpoint's recipe says, for the server, batch jobs and the pipeline alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from optimum_tpu.checkpoint.sentence_files import EmbeddingRecipe
from optimum_tpu.engine.hidden import HiddenStates, Pooling, States
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import ContextLengthError, InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation, Message
from optimum_tpu.text.escaping import FilledText
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.tokenizer import PromptText

_POOLED_BY_THE_ENGINE: dict[str, Pooling] = {"max": "max", "weightedmean": "weighted_mean"}  # the rest are means
_LEAST_NORM = 1e-12  # as in PyTorch's `normalize`


@dataclass(frozen=True)
class EmbeddingOptions:
    prompt_name: str | None = None  # one of the checkpoint's prompts, in place of its default
    dimensions: int | None = None  # keep the first so many, and normalise again if the checkpoint does
    truncate: bool = False  # drop the end of a text that is too long, which is otherwise refused


class Embedder:
    """Making one checks the options. It needs no device."""

    def __init__(self, model: RequestMaker, recipe: EmbeddingRecipe, options: EmbeddingOptions) -> None:
        self._model = model
        self._recipe = recipe
        self._options = options
        name = recipe.default_prompt_name if options.prompt_name is None else options.prompt_name
        if name is not None and name not in recipe.prompts:
            known = ", ".join(recipe.prompts) or "none"
            raise InvalidInputError(f"`prompt_name` must be one of the checkpoint's prompts, and it has: {known}")
        self._prompt = "" if name is None else recipe.prompts[name]
        width = min(recipe.width or model.limits.hidden_size, model.limits.hidden_size)
        if options.dimensions is not None and not (
            isinstance(options.dimensions, int) and 1 <= options.dimensions <= width
        ):
            raise InvalidInputError(f"`dimensions` must be 1 to {width}, not {options.dimensions}")
        stated = recipe.max_tokens or (model.tokenizer.inner.model_max_length if recipe.is_stated else None)
        self._max_tokens = min(stated or model.max_prompt_tokens, model.max_prompt_tokens)

    def write(self, text: str | FilledText) -> PromptText:
        """Returns the text under the prompt."""
        written = self._written(text)
        if not self._options.truncate:
            self._model.check_length(written.text)
        return written

    def encode(self, text: str) -> list[int]:
        written = self.write(text)
        return self._model.tokenizer.encode(written.text, written.add_special_tokens)

    def request(self, tokens: Sequence[int], adapter: str | None = None) -> Request:
        if len(tokens) > self._max_tokens:
            tokens = self._truncated(tokens)
        parameters = GenerationParameters(max_new_tokens=0, use_checkpoint_defaults=False, adapter=adapter)
        request = self._model.request(tokens, parameters)
        positions = range(self._first_pooled, len(tokens))
        if not positions:
            raise InvalidInputError("the text is empty, and this checkpoint leaves the prompt out of an embedding")
        positions = {"lasttoken": positions[-1:], "cls": positions[:1]}.get(self._recipe.pooling, positions)
        pooling = _POOLED_BY_THE_ENGINE.get(self._recipe.pooling, "mean")
        return replace(request, hidden_states=HiddenStates(positions, pooling=pooling))

    def embedding(self, request: Request, pooled: States | None) -> np.ndarray:
        """Returns float32 `[dimensions]`, from the hidden states that the engine gave for one of our requests."""
        assert pooled is not None and request.hidden_states
        vector = pooled[-1].reshape(-1)
        if not np.isfinite(vector).all():
            raise InvalidInputError("the embedding is not finite (float16 can overflow: try bfloat16)")
        if self._recipe.pooling == "mean_sqrt_len_tokens":
            vector = vector * len(request.hidden_states.positions) ** 0.5
        vector = vector[: self._options.dimensions]
        if self._recipe.normalizes:
            vector = vector / max(float(np.linalg.norm(vector)), _LEAST_NORM)
        return vector[: self._recipe.width]

    def _written(self, text: str | FilledText) -> PromptText:
        recipe = self._recipe
        parts = list(text.parts) if isinstance(text, FilledText) else [text]
        prompt = self._prompt
        if recipe.lowers_case:
            parts = [part.lower() for part in parts]
            prompt = prompt.lower()
        if recipe.is_chat:
            messages = [*([Message("system", prompt)] if prompt else []), Message("user", "".join(parts))]
            conversation = Conversation(messages, add_generation_prompt=recipe.add_generation_prompt)
            return PromptText(self._model.chat_format.render(conversation), add_special_tokens=False)
        parts[0] = prompt + parts[0]
        joined = self._model.chat_format.escaper.join(FilledText(parts)) if len(parts) > 1 else parts[0]
        return PromptText(joined, add_special_tokens=True)

    def _truncated(self, tokens: Sequence[int]) -> list[int]:
        """Keeps the tokens that close every text, since the last of them may be the one that is pooled."""
        if not self._options.truncate:
            raise ContextLengthError(
                f"the text has {len(tokens)} tokens, and an embedding takes {self._max_tokens}: "
                "shorten it, or set `truncate` to drop its end"
            )
        from_the_end = zip(reversed(self.encode("a")), reversed(self.encode("1")))
        closing = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], from_the_end)][::-1]
        return [*tokens[: self._max_tokens - len(closing)], *closing]

    @cached_property
    def _first_pooled(self) -> int:
        if self._recipe.pools_prompt or self._recipe.is_chat or not self._prompt:
            return 0
        *tokens, last = self.encode("")
        return len(tokens) if last in self._model.tokenizer.special_tokens else len(tokens) + 1

"""Turns prompts and parameters into the engine's requests, for the server, batch jobs and the commands alike."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from optimum_tpu.engine.adapters import check_adapter
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import ContextLengthError, InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.chat.prompt import ChatFormat
from optimum_tpu.text.escaping import FilledText, RenderedText
from optimum_tpu.text.lengths import LengthGauge
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.tokenizer import PromptText, Tokenizer

if TYPE_CHECKING:
    from optimum_tpu.text.grammar import GrammarCompiler

Prompt = str | FilledText | Sequence[int] | Conversation


class RequestMaker:
    """It needs no device, and threads may share it. The chat format and the grammar compiler are made on first use."""

    def __init__(
        self, tokenizer: Tokenizer, limits: Limits, generation_config: Any, allow_special_tokens: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.allow_special_tokens = allow_special_tokens  # in the texts of a conversation
        self.limits = limits
        self.eos_token_ids = _eos_token_ids(generation_config, tokenizer)
        self._generation_config = generation_config
        self._gauge = LengthGauge(tokenizer)
        self._token_bytes: dict[int, bytes] = {}  # of the tokens that have been asked for

    @property
    def adapter_names(self) -> Sequence[str]:
        return ()

    @property
    def max_prompt_tokens(self) -> int:
        return self.limits.max_total_tokens

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.allow_special_tokens)

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from optimum_tpu.text.grammar import GrammarCompiler  # plain generation runs without llguidance

        return GrammarCompiler(self.tokenizer, self.limits.vocab_size, self.eos_token_ids)

    def prepare(self) -> None:
        """Makes now what would be made on first use, so that no request waits for it."""
        _ = self.grammars
        _ = self.chat_format

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Returns the prompt's token ids."""
        if not isinstance(prompt, str | FilledText | Conversation):
            return prompt
        written = self.write(prompt)
        return self.tokenizer.encode(written.text, written.add_special_tokens)

    def write(self, prompt: str | FilledText | Conversation) -> PromptText:
        """Returns the text that stands for a prompt."""
        if isinstance(prompt, Conversation):
            return PromptText(self.render(prompt), add_special_tokens=False)
        text = self.chat_format.escaper.join(prompt) if isinstance(prompt, FilledText) else prompt
        self.check_length(text)
        return PromptText(text, add_special_tokens=True)

    def render(self, conversation: Conversation) -> RenderedText:
        """Returns the conversation as the model's chat template writes it."""
        text = self.chat_format.render(conversation)
        self.check_length(text)
        return text

    def check_length(self, text: str) -> None:
        """Refuses a text that is far too long, before it is tokenized whole."""
        self._refuse_past(text, self.limits.max_total_tokens, "max_total_tokens")

    def _refuse_past(self, text: str, most: int, source: str, may_guess: bool = True) -> None:
        if self._gauge.exceeds(text, most, may_guess):
            raise ContextLengthError(f"the prompt has more than {most} tokens ({source}): shorten it")

    def request(self, prompt: Prompt, parameters: GenerationParameters) -> Request:
        """Returns the engine's request for one sequence, or refuses one that the engine could never serve."""
        if parameters.adapter is not None:
            check_adapter(parameters.adapter, self.adapter_names)
        token_ids = self.encode(prompt)
        max_new_tokens = parameters.new_token_limit(room=self.limits.max_total_tokens - len(token_ids))
        request = Request(
            prompt=token_ids,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min(parameters.min_new_tokens or 0, max_new_tokens),
            sampling=parameters.sampling(self._generation_config),
            eos_token_ids=self._final_tokens(parameters),
            logprobs=parameters.logprobs,
            prompt_logprobs=parameters.prompt_logprobs,
            constraint=parameters.grammar.copy() if parameters.grammar else None,
            adapter=parameters.adapter,
        )
        self.limits.check(request)
        return request

    def _final_tokens(self, parameters: GenerationParameters) -> frozenset[int]:
        """Returns the tokens that end the text. A stop string that is a special token would never be decoded."""
        tokens = frozenset() if parameters.ignore_eos else self.eos_token_ids
        if parameters.stop:
            tokens |= {id for id, text in self.tokenizer.special_tokens.items() if text in parameters.stop}
        if outside := [id for id in parameters.stop_token_ids if not 0 <= id < self.limits.vocab_size]:
            raise InvalidInputError(f"`stop_token_ids` has {outside[0]}, which is outside the vocabulary")
        return tokens.union(parameters.stop_token_ids)

    def token_bytes(self, token: int) -> bytes:
        """Returns one token's bytes. To decode it alone would lose a leading space, or a part of a character."""
        if token not in self._token_bytes:
            content = self.grammars.token_bytes(token)
            if content is None:
                content = self.tokenizer.decode([token], skip_special_tokens=False).encode()
            self._token_bytes[token] = content
        return self._token_bytes[token]

    def token_text(self, token: int) -> str:
        """Returns one token's text, with U+FFFD for a part of a character."""
        return self.token_bytes(token).decode(errors="replace")


def _eos_token_ids(generation_config: Any, tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the tokens that end a text. Some checkpoints name the one that ends a turn in the tokenizer alone."""
    configured = generation_config.eos_token_id
    if configured is None or isinstance(configured, int):
        configured = [configured]
    return frozenset(token for token in (*configured, tokenizer.eos_token_id) if token is not None)

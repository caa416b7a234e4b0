"""A loaded model with its tokenizer. The server, batch jobs and the commands all make their requests here."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.engine.request import Request
from optimum_tpu.loading.load import Loaded, load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.chat.formats import ChatFormat
from optimum_tpu.text.chat.prompt import check_can_chat, render_prompt
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from optimum_tpu.text.grammar import GrammarCompiler

Prompt = str | Sequence[int] | Conversation
INTERRUPT_SECONDS = 0.5  # the longest wait for another thread after Ctrl-C: enough for a step, not for a compilation


class TextModel:
    """Turns prompts and parameters into the engine's requests. Threads may share it.

    The chat format and the grammar compiler are made when they are first used.
    """

    def __init__(self, loaded: Loaded, tokenizer: Tokenizer) -> None:
        self.loaded = loaded
        self.engine = loaded.engine
        self.limits = loaded.limits
        self.tokenizer = tokenizer
        self.eos_token_ids = _eos_token_ids(loaded, tokenizer)
        self._token_bytes: dict[int, bytes] = {}  # of the tokens that have been asked for

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from optimum_tpu.text.grammar import GrammarCompiler  # plain generation runs without llguidance

        return GrammarCompiler(self.tokenizer, self.limits.vocab_size, self.eos_token_ids)

    def prepare(self) -> None:
        """Makes now what would be made on first use, so that no request waits for it."""
        _ = self.grammars
        _ = self.chat_format.tool_support

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Returns the prompt's token ids."""
        if isinstance(prompt, Conversation):
            return self.tokenizer.encode_rendered(self.render(prompt))
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return prompt

    def render(self, conversation: Conversation) -> str:
        """Returns the conversation as the model's chat template writes it."""
        return render_prompt(conversation, self.chat_format)

    def request(self, prompt: Prompt, parameters: GenerationParameters) -> Request:
        """Returns the engine's request for one sequence, or refuses one that the engine could never serve."""
        token_ids = self.encode(prompt)
        max_new_tokens = parameters.new_token_limit(room=self.limits.max_total_tokens - len(token_ids))
        request = Request(
            prompt=token_ids,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min(parameters.min_new_tokens or 0, max_new_tokens),
            sampling=parameters.sampling(self.loaded.generation_config),
            eos_token_ids=self.eos_token_ids,
            logprobs=parameters.logprobs,
            prompt_logprobs=parameters.prompt_logprobs,
            constraint=parameters.grammar.copy() if parameters.grammar else None,
        )
        self.limits.check(request)
        return request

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

    def close(self, timeout: float | None = None) -> bool:
        """Frees the devices once the running step has ended. Returns False if that takes more than `timeout` seconds.

        Closing then goes on in the background, since a step cannot be interrupted.
        """
        if timeout is None:
            self.loaded.close()
            return True
        closer = threading.Thread(target=self.loaded.close, name="optimum-tpu closer", daemon=False)
        closer.start()
        closer.join(timeout)
        return not closer.is_alive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Closes the model. After Ctrl-C it does not wait for a long step."""
        self.close(INTERRUPT_SECONDS if error_type is KeyboardInterrupt else None)


def load_text_model(model_id: str | Repository, options: LoadOptions, chat: bool = False) -> TextModel:
    """Loads a checkpoint. With `chat`, one that cannot chat is refused before its weights are read."""
    repository = Repository.of(model_id, options)
    tokenizer = Tokenizer.load(repository, options)
    if chat:
        check_can_chat(tokenizer)
    return TextModel(load_pretrained(repository, options), tokenizer)


def _eos_token_ids(loaded: Loaded, tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the tokens that end a text. Some checkpoints name the one that ends a turn in the tokenizer alone."""
    configured = loaded.generation_config.eos_token_id
    if configured is None or isinstance(configured, int):
        configured = [configured]
    return frozenset(token for token in (*configured, tokenizer.eos_token_id) if token is not None)

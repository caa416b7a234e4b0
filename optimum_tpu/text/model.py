"""A loaded model with its tokenizer."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Self

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.sentence_files import EmbeddingRecipe, read_recipe
from optimum_tpu.loading.load import load_pretrained
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.chat.prompt import check_can_chat
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.tokenizer import Tokenizer

INTERRUPT_SECONDS = 0.5  # the longest wait for another thread after Ctrl-C: enough for a step, not for a compilation


class TextModel(RequestMaker):
    """Makes requests, and has the engine that runs them."""

    def __init__(self, loaded: Loaded, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, loaded.limits, loaded.generation_config)
        self.loaded = loaded
        self.engine = loaded.engine

    @property
    def adapter_names(self) -> Sequence[str]:
        return self.loaded.adapter_names

    @cached_property
    def embedding_recipe(self) -> EmbeddingRecipe:
        return read_recipe(self.loaded.source)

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


def load_text_model(
    model_id: str | Repository, options: LoadOptions, chat: bool = False, chat_template: str | None = None
) -> TextModel:
    """Loads a checkpoint, with `chat_template` in place of its own.

    With that or with `chat`, one that cannot chat is refused before its weights are read.
    """
    repository = Repository.of(model_id, options)
    tokenizer = Tokenizer.load(repository, options)
    if chat_template is not None:
        tokenizer.replace_chat_template(chat_template)
    if chat or chat_template is not None:
        check_can_chat(tokenizer)
    return TextModel(load_pretrained(repository, options), tokenizer)

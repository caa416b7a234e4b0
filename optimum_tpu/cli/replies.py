"""Streams a model's replies to stdout, for `generate` and `chat`."""

import argparse
import time
from contextlib import closing

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.cli.arguments import load_options
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.loading.load import load_pretrained
from optimum_tpu.text.parameters import DEFAULT_NEW_TOKENS, default_sampling, eos_token_ids, with_parameters
from optimum_tpu.text.stream import Detokenizer
from optimum_tpu.text.tokenizer import Tokenizer


class Replier:
    def __init__(self, args: argparse.Namespace, chat: bool = False) -> None:
        options = load_options(args)
        given = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
        self._sampling = {name: value for name, value in given.items() if value is not None}
        self._max_new_tokens = args.max_new_tokens
        Sampling(**self._sampling)  # a bad flag is refused before the model loads, and so is a model that cannot chat
        repository = Repository(args.model_id, options)
        self.tokenizer = Tokenizer.load(repository, options)
        if chat:
            self.tokenizer.render_chat([{"role": "user", "content": ""}])
        self.loaded = load_pretrained(repository, options)

    def reply(self, prompt: list[int]) -> tuple[str, list[float]]:
        """Returns the text, and when each token arrived."""
        engine, config = self.loaded.engine, self.loaded.generation_config
        sampling = with_parameters(self._sampling, default_sampling(config))
        room = max(1, engine.limits.max_total_tokens - len(prompt))
        request = Request(
            prompt, self._max_new_tokens or min(room, DEFAULT_NEW_TOKENS), sampling, eos_token_ids(config)
        )
        detokenizer, text, times = Detokenizer(self.tokenizer.decode, prompt), "", []
        with closing(engine.stream([request])) as updates:
            for update in updates:
                times.append(time.monotonic())
                piece = detokenizer.push(update.token.id) if update.token and update.finish != "eos" else ""
                piece += detokenizer.flush() if update.finish else ""
                print(piece, end="", flush=True)
                text += piece
        print(flush=True)
        return text, times

"""Runs a model for the commands: streams its replies to stdout, and leaves at once on Ctrl-C."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from optimum_tpu.cli import INTERRUPTED
from optimum_tpu.text.model import INTERRUPT_SECONDS, TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import Prompt
from optimum_tpu.text.stream import ReplyDecoder


@dataclass(frozen=True)
class Reply:
    text: str
    token_times: list[float]  # when each token arrived, by `time.monotonic`


def generation_parameters(args: argparse.Namespace) -> GenerationParameters:
    """Returns the parameters that the flags of `add_reply_arguments` give, or refuses a bad one."""
    return GenerationParameters(
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )


def print_reply(model: TextModel, prompt: Prompt, parameters: GenerationParameters) -> Reply:
    """Generates a reply, and prints it as it arrives."""
    request = model.request(prompt, parameters)
    decoder = ReplyDecoder(request, model.tokenizer.decode)
    texts = []
    token_times = []
    with closing(model.engine.stream([request])) as updates:
        for update in updates:
            token_times += [time.monotonic()] * len(update.tokens)
            texts.append("".join(piece.text for piece in decoder.push(update)))
            print(texts[-1], end="", flush=True)
    print(flush=True)
    return Reply("".join(texts), token_times)


@contextmanager
def closing_model(model: TextModel) -> Iterator[None]:
    """Closes the model at the end. Ctrl-C in a long step ends the process, since Python would wait for the step."""
    timeout = None
    try:
        yield
    except KeyboardInterrupt:
        timeout = INTERRUPT_SECONDS
        raise
    finally:
        if not model.close(timeout):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(INTERRUPTED)

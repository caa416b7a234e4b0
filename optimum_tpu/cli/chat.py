"""Talk to a model in the terminal."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from optimum_tpu.cli.arguments import (
    add_load_arguments,
    add_reply_arguments,
    add_template_argument,
    options_without_adapters,
)

_KEYS = "/clear starts again, Ctrl-C stops a reply, Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", help="the system prompt")
    add_reply_arguments(parser)
    add_load_arguments(parser)
    add_template_argument(parser)


def run(args: argparse.Namespace) -> int:
    from optimum_tpu.cli.replies import closing_model, generation_parameters, print_reply
    from optimum_tpu.text.chat.conversation import Conversation, Message
    from optimum_tpu.text.model import load_text_model
    from optimum_tpu.text.stream import REQUEST_ERRORS

    with suppress(ImportError):
        import readline  # noqa: F401 - gives `input` its editing keys

    parameters = generation_parameters(args)
    model = load_text_model(args.model_id, options_without_adapters(args), chat=True, chat_template=args.chat_template)
    print(f"{args.model_id} on {model.loaded}. {_KEYS}", file=sys.stderr)
    opening = [Message("system", args.system)] if args.system else []
    history = opening
    with closing_model(model):
        for line in _typed_lines():
            if line.strip() == "/clear":
                history = opening
                continue
            messages = [*history, Message("user", line)]
            try:
                reply = print_reply(model, Conversation(messages), parameters)
            except KeyboardInterrupt:
                print("\n(stopped; that turn is forgotten)", file=sys.stderr)
            except REQUEST_ERRORS as error:
                print(f"error: {error} (/clear starts again)", file=sys.stderr)
            else:
                history = [*messages, Message("assistant", reply.text)]
    return 0


def _typed_lines() -> Iterator[str]:
    """Yields the lines of stdin that are not blank."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line

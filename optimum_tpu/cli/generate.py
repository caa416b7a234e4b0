"""Generate text from a prompt."""

import argparse
import sys
import time

from optimum_tpu.cli.arguments import add_load_arguments, add_reply_arguments, options_without_adapters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", default="What is a TPU? Answer in two sentences.", help="(default: %(default)r)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add_reply_arguments(parser)
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from optimum_tpu.cli.replies import closing_model, generation_parameters, print_reply
    from optimum_tpu.text.chat.conversation import Conversation
    from optimum_tpu.text.model import load_text_model

    parameters = generation_parameters(args)
    model = load_text_model(args.model_id, options_without_adapters(args))
    use_template = model.tokenizer.has_chat_template and not args.raw
    prompt = Conversation.from_user(args.prompt) if use_template else args.prompt
    with closing_model(model):
        reply = print_reply(model, prompt, parameters)
    print(f"{model.loaded}: {_speed(reply.token_times, started)}", file=sys.stderr)
    return 0


def _speed(token_times: list[float], started: float) -> str:
    """Returns a sentence on how soon and how fast the tokens came."""
    first, *later = token_times
    report = f"{len(token_times)} tokens, the first after {first - started:.1f} s of start-up"
    if later:
        report += f", then {len(later) / (later[-1] - first):.1f} tokens/s"
    return report

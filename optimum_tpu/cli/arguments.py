"""The flags that several commands share: those that load a model, and those that choose tokens."""

import argparse
from pathlib import Path
from typing import Any

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.options import OPTIONS_WITH_FLAGS, LoadOptions, flag_of, supported_quantize

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--model-id`, and a flag for each load option."""
    group = parser.add_argument_group("model")
    group.add_argument("--model-id", default=DEFAULT_MODEL, help="a Hub id or a folder (default: %(default)s)")
    for option in OPTIONS_WITH_FLAGS:
        kind = option.metadata["kind"]
        value: dict[str, Any]
        if kind is bool:
            value = {"action": "store_true"}
        else:
            value = {"type": kind, "choices": option.metadata["choices"], "metavar": "N" if kind is int else None}
        if option.name == "quantize":
            value["type"] = supported_quantize  # runs before the check of `choices`, which would not name the way
        group.add_argument(flag_of(option), dest=option.name, help=option.metadata["help"], **value)


def load_options(args: argparse.Namespace) -> LoadOptions:
    """Returns the options that the flags of `add_load_arguments` gave."""
    return LoadOptions(**{option.name: getattr(args, option.name) for option in OPTIONS_WITH_FLAGS})


def options_without_adapters(args: argparse.Namespace) -> LoadOptions:
    """Returns the options for a command that has no request to name an adapter in."""
    if args.lora_adapters:
        raise UnsupportedError("--lora-adapters is for `serve` and `batch`: give one adapter as --model-id")
    return load_options(args)


def add_template_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--chat-template`, whose value becomes the file's text."""
    help = "a Jinja file to use in place of the checkpoint's chat template"
    parser.add_argument("--chat-template", type=_template_text, metavar="FILE", help=help)


def _template_text(name: str) -> str:
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8: save it as that") from None


def positive(text: str) -> int:
    """Parses a flag's value as a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for a reply's length and its sampling."""
    group = parser.add_argument_group("generation", "The checkpoint's generation_config.json has the defaults.")
    group.add_argument("--max-new-tokens", type=positive, metavar="N", help="(default: 256)")
    group.add_argument("--temperature", type=float, metavar="X", help="0 always takes the likeliest token")
    group.add_argument("--top-k", type=int, metavar="N", help="sample from this many of the likeliest tokens")
    group.add_argument("--top-p", type=float, metavar="X", help="sample from the likeliest tokens that add up to this")
    group.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")

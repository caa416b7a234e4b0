"""The `optimum-tpu` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, which returns the exit status. They import
the frameworks inside `run`, so that `--help` is quick and opens no device.
"""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from optimum_tpu import __version__
from optimum_tpu.errors import OptimumTPUError

COMMANDS = ("generate", "chat", "serve", "batch", "plan", "doctor", "bench")
# At Python's default, a tenth of a start goes to searching the imports for garbage.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
# A shell reports a process that a signal ended as 128 plus the signal's number.
INTERRUPTED = 128 + signal.SIGINT
_BROKEN_PIPE = 128 + signal.SIGPIPE


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="optimum-tpu", description="Run Hugging Face language models on TPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        args = build_parser().parse_args(argv)
        return args.run(args)
    except OptimumTPUError as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it flushes at exit
        return _BROKEN_PIPE

"""Run the prompts of large files into a JSON Lines file. The same command resumes an interrupted job."""

import argparse
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from optimum_tpu.cli.arguments import add_load_arguments, add_reply_arguments, add_template_argument, load_options

BAD_ROWS = 3  # the exit status of a job that is complete, so that a script can tell it from one to run again
_ERRORS_SHOWN = 20
_SETTINGS = (
    "column format encoding chat chat_template score shard stop max_new_tokens temperature top_k top_p seed"
).split()
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 30  # a log should not fill up with bars


def _shard(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)/(\d+)", text):
        index, count = map(int, match.groups())
        if index < count:
            return index, count
    raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1, such as 0/4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, nargs="+", action="extend", metavar="FILE", help="JSON, Parquet, CSV, TSV or text")
    add("--output", required=True, metavar="FILE", help="gets a JSON line for each row")
    add("--column", metavar="NAME", help="the field that holds the prompt (default: prompt or messages)")
    add("--format", help="json, csv, unquoted-tsv, parquet or text (default: from the file's name)")
    add("--encoding", help="of files with no byte-order mark (default: utf-8)")
    add("--chat", action="store_true", help="put each prompt in the chat template, as a user's message")
    add("--score", action="store_true", help="give log-likelihood and perplexity in place of generated text")
    add("--shard", type=_shard, metavar="I/N", help="run every Nth row, from row I on; I counts from 0")
    add("--stop", action="append", metavar="TEXT", help="end a row's text before this; may be repeated")
    add_reply_arguments(parser)
    add_load_arguments(parser)
    add_template_argument(parser)


def run(args: argparse.Namespace) -> int:
    from optimum_tpu.batch.readers.inputs import Input
    from optimum_tpu.batch.settings import Settings

    options = load_options(args)
    settings = Settings.of(**{name: getattr(args, name) for name in _SETTINGS})
    inputs = [Input.scan(name, settings) for name in args.input]
    # Only now, so that a bad file is refused at once.
    from optimum_tpu.batch.job import Job
    from optimum_tpu.cli.replies import closing_model

    with ExitStack() as last_of_all, closing(Job(args.model_id, options, inputs, settings, args.output)) as job:
        earlier_rows = job.output.rows
        if not job.finished:
            model = job.load_model()
            last_of_all.enter_context(closing_model(model))  # by then the output is on the disk
            with closing(job.run(model)) as results:
                _show_progress(results, earlier_rows, job.total)

    output = job.output
    summary = f"{output.rows} rows are in {output.path}"
    if earlier_rows:
        summary += f", {earlier_rows} from an earlier run"
    if output.failures:
        summary += f"; {output.failures} failed and have an `error`"
    print(summary, file=sys.stderr)
    return BAD_ROWS if output.failures else 0


def _show_progress(results: Iterable[Mapping[str, Any]], earlier_rows: int, total: int) -> None:
    """Reads the results to their end, under a progress bar, and prints the first errors."""
    from tqdm import tqdm

    interval = _TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_REFRESH_SECONDS
    started = time.monotonic()
    tokens = 0
    errors = 0
    with tqdm(total=total, initial=earlier_rows, unit="row", mininterval=interval, miniters=1, smoothing=0) as bar:
        for result in results:
            if "error" in result:
                errors += 1
                if errors <= _ERRORS_SHOWN:
                    bar.write(result["error"], file=sys.stderr)
            tokens += result.get("completion_tokens") or result.get("scored_tokens", 0)
            rate = tokens / (time.monotonic() - started)
            bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
            bar.update()
